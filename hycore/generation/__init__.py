"""Decoding on a paged cache."""

from hycore.generation.decoding import Output, generate

__all__ = ["Output", "generate"]
