"""How a lowering offers one of our own kernels in place of its torch steps."""
