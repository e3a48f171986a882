"""Turning nodes into a straight run of torch steps for fixed shapes."""
