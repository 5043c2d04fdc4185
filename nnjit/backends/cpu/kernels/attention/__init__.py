"""Attention that never holds the whole matrix of scores. Each thread takes whole heads."""

from nnjit.backends.cpu.kernels.attention import blocks, few_queries  # noqa: F401 (they register their kernels)
