"""The ways to run a trace: eagerly, as a CUDA graph, and compiled."""
