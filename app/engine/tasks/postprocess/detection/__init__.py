"""Object detection, with a module for each layout of the outputs."""
