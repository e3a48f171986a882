"""Splitting a model between a delegate and the CPU, and explaining the split."""
