"""Copies from a mapped file to a GPU."""

import torch
from torch import Tensor

LEAST_STAGED_BYTES = 1 << 20
PIECE_BYTES = 32 << 20


def copy_into(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`, which on a GPU may still be running in the current stream.

    The driver would read the file with one thread. Here all of torch's threads fill a piece of pinned memory,
    while the GPU fetches the piece before.
    """
    uploads = target.is_cuda and source.is_cpu and source.shape == target.shape
    if not uploads or source.nbytes < LEAST_STAGED_BYTES:
        target.copy_(source)
        return
    rows = max(PIECE_BYTES * len(source) // source.nbytes, 1)
    for place, piece in zip(target.split(rows), source.split(rows), strict=True):
        staged = torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=True)
        place.copy_(staged.copy_(piece), non_blocking=True)
