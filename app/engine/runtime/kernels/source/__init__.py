"""The kernels, in Triton. All take the same arguments, which `Launch` supplies.

Triton 3.6 passes a spec's nested object or tuple to another function only by way of a `tl.constexpr` variable.
"""
