"""Using our own kernels in a trace: planning their launches, tuning them, and checking them against torch."""
