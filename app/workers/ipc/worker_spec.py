from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    """A place that one worker process after another fills."""

    name: str
    role: str
    device: str
    threads: int
    # How many workers share the device's memory.
    sharers: int
    # To connect, send one end of a socket pair through this descriptor.
    door: int
    # The descriptor of the worker's `Heartbeat`.
    page: int

    @property
    def descriptors(self) -> tuple[int, int]:
        return self.door, self.page
