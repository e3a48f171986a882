"""Compiling for a worker in child processes, so that no request waits, and the cache that they fill."""
