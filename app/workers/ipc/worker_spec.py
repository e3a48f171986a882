from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    """A worker's settings and descriptors, which stay the same when its process is replaced."""

    name: str
    role: str
    device: str
    threads: int
    # How many workers share the device's memory.
    workers_on_device: int
    # To connect, send one end of a socket pair through this descriptor.
    connect_fd: int
    heartbeat_fd: int
    # How many inference workers share the machine's memory.
    workers_on_host: int = 1

    @property
    def descriptors(self) -> tuple[int, int]:
        return self.connect_fd, self.heartbeat_fd
