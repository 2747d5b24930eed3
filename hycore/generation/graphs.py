"""Keeps the GPU fed: steps are replayed from a CUDA graph, and their results are read without stopping it."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


class Graphed:
    """Calls a function that works only on tensors that stay in place.

    The first call is eager and loads the kernels. The second captures a graph, which every later one replays.
    """

    def __init__(self, function: Callable[[], None], device: torch.device) -> None:
        self.function, self.device = function, device
        self.warm = False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if not self.warm:
            self.warm = True
            self.function()
            return
        with torch.cuda.device(self.device):
            if self.graph is None:
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(
                    self.graph, stream=_capture_stream(self.device), capture_error_mode="thread_local"
                ):
                    self.function()
            self.graph.replay()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each GPU, as cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class Download:
    """A tensor's values as they are when the work that is queued so far has run."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy = tensor.to("cpu", non_blocking=True, copy=True)
        self.arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> list[list[int]]:
        if self.arrived is not None:
            self.arrived.synchronize()
        return self.copy.tolist()
