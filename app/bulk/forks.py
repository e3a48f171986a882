"""A runner in several forks of this process, which share its inputs."""

import pickle
import socket
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

from litesplit.bulk.inputs import LoadedInput
from litesplit.bulk.pipelines import ResultPart, Runner
from litesplit.engine.tasks.landmarks.scheduling import in_order
from litesplit.errors import WorkerLost
from litesplit.system.processes import LONGEST_SECONDS, ChildProcess, Crashed


class _RunnerProcess:
    def __init__(self, runner: Runner) -> None:
        self._child = ChildProcess("runner", fork=True)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._child.start(partial(_serve, runner, theirs), LONGEST_SECONDS)
            self._channel = ours.makefile("rwb")
        self._turn = threading.Lock()
        self._failure: Exception | None = None
        self.open_inputs = 0

    def next_part(self, key: int, loaded: LoadedInput | None) -> ResultPart:
        """The next part of the input under the key, which comes `loaded` the first time."""
        with self._turn:
            if not self._failure:
                try:
                    pickle.dump((key, loaded), self._channel, pickle.HIGHEST_PROTOCOL)
                    self._channel.flush()
                    part: ResultPart = pickle.load(self._channel)
                    return part
                except (OSError, EOFError, pickle.UnpicklingError):
                    self._failure = self._why_ended()
            raise self._failure

    def _why_ended(self) -> Exception:
        try:
            self._child.result()
        except Crashed as crash:
            return WorkerLost(f"A process of this run {crash}: run it again, with -o to resume.")
        except Exception as error:
            return error
        raise AssertionError("it serves for ever")

    def close(self) -> None:
        self._child.close()


def _serve(runner: Runner, connection: socket.socket) -> None:
    runs: dict[int, Iterator[ResultPart]] = {}
    with connection, connection.makefile("rwb") as channel:
        while True:
            key, loaded = pickle.load(channel)
            if loaded:
                runs[key] = runner([loaded])
            part = next(runs[key])
            if part.is_last:
                del runs[key]
            pickle.dump(part._replace(input=part.input.shortened()), channel, pickle.HIGHEST_PROTOCOL)
            channel.flush()


@dataclass(slots=True)
class _SharedInput:
    loaded: LoadedInput
    # It stays with the process that began it.
    process: _RunnerProcess | None = None
    is_done: bool = False


@contextmanager
def forked(runner: Runner, count: int) -> Iterator[Runner]:
    """The runner, with the same results in the same order. Enter it before this process starts any threads."""
    choosing = threading.Lock()

    def advance(batch: Sequence[_SharedInput]) -> list[ResultPart]:
        [shared] = batch
        new = None if shared.process else shared.loaded
        with choosing:
            process = shared.process = shared.process or min(processes, key=lambda each: each.open_inputs)
            process.open_inputs += bool(new)
        part = process.next_part(id(shared), new)
        with choosing:
            process.open_inputs -= part.is_last
        shared.is_done = part.is_last
        return [part]

    def run(inputs: Iterable[LoadedInput]) -> Iterator[ResultPart]:
        # A second thread for each process has its next request ready.
        for shared, part in in_order(map(_SharedInput, inputs), advance, 2 * count):
            yield part._replace(input=shared.loaded)

    with ExitStack() as stack:
        processes = [stack.enter_context(closing(_RunnerProcess(runner))) for _ in range(count)]
        yield run
