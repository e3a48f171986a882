"""The messages and the shared memory between an HTTP process and a worker."""
