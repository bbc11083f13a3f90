"""The Triton kernels, each behind a function on tensors. No other package imports Triton.

They use no `tl.dot`, no autotuning and no atomics. Triton's interpreter can therefore run every
one of them as a GPU would, and their results repeat to the bit.
"""
