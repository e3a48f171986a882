"""What runs a model on this machine: the runner, over backends, passes, operators and kernels."""
