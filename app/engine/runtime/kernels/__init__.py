"""Our own GPU kernels: their specs and launches, with their Triton functions in `source`."""
