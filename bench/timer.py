"""The clocks, and the ceilings that the roofline is made of."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import torch

from hycore.reference.numerics import FP8

from .case import Call

WARM_REPLAYS, FEWEST_REPLAYS, MOST_REPLAYS = 2, 5, 15
ENOUGH_MS = 50
SETTLE_S = 0.05
EAGER_CALLS = 15


def time_us(calls: Sequence[Call], device: torch.device) -> float:
    """The median time per call: inside a CUDA graph on a GPU, by the wall clock on a CPU."""
    return _graph_us(calls) if device.type == "cuda" else host_us(calls)


def host_us(calls: Sequence[Call]) -> float:
    """The median time until an eager call returns. So few calls never fill a GPU's launch queue."""
    samples = []
    for call in islice(cycle(calls), EAGER_CALLS):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


def _graph_us(calls: Sequence[Call]) -> float:
    for call in calls[:2]:  # whatever compiles or loads on first use does so outside the capture
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def replay_ms() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    # A capture hands cached memory back to the driver, and for some milliseconds after that memory is slower.
    time.sleep(SETTLE_S)
    once = min(replay_ms() for _ in range(WARM_REPLAYS))
    replays = min(max(int(ENOUGH_MS / once), FEWEST_REPLAYS), MOST_REPLAYS)
    return statistics.median(replay_ms() for _ in range(replays)) * 1000 / len(calls)


@dataclass(frozen=True)
class Ceilings:
    read_tb_s: float
    bf16_tflop_s: float
    fp8_tflop_s: float

    def floor_us(self, bytes_moved: float, operations: float, fp8: bool) -> float:
        rate = self.fp8_tflop_s if fp8 else self.bf16_tflop_s
        return max(bytes_moved / self.read_tb_s, operations / rate) / 1e6


def measure_ceilings(device: torch.device) -> Ceilings:
    """Time one large read and large square matrix products."""

    def tera_per_second(work: int, call: Call) -> float:
        return work / time_us([call, call], device) / 1e6

    on_gpu = device.type == "cuda"
    data = torch.rand(2**29 if on_gpu else 2**24, device=device)
    bandwidth = tera_per_second(data.nbytes, data.sum)

    n = 8192 if on_gpu else 512
    a, b = torch.randn(2, n, n, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
    rate = tera_per_second(2 * n**3, partial(torch.mm, a, b.T))
    if not on_gpu:  # the reference multiplies every format in FP32
        return Ceilings(bandwidth, rate, rate)
    one = torch.ones((), device=device)
    fp8_product = partial(
        torch._scaled_mm, a.to(FP8), b.to(FP8).T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
    )
    return Ceilings(bandwidth, rate, tera_per_second(2 * n**3, fp8_product))
