import os
import time

import pytest

from litesplit.config import Limits
from litesplit.engine.options import Precision, TargetOptions
from litesplit.errors import SequenceLost, UnknownSequence
from litesplit.workers.ipc.messages import Infer, SequenceId, SequenceStep
from litesplit.workers.ipc.shared_memory import anonymous_file
from litesplit.workers.worker.sequence_list import SequenceList
from litesplit.workers.worker.sequences import Sequences

ONE, OTHER_CALLERS = SequenceId("a", "1"), SequenceId("b", "1")


@pytest.fixture
def file():
    yield (descriptor := anonymous_file())
    os.close(descriptor)


def test_what_one_process_left_open_is_lost_in_the_next_until_it_expires_or_starts_again(file):
    first = SequenceList(file, now=0)
    for name in "open", "ended", "restarted":
        first.add(name, ONE, expires=10)
    first.remove("ended", ONE)
    assert not first.is_lost("open", ONE, now=1)
    SequenceList(file, now=1).remove("restarted", ONE)
    third = SequenceList(file, now=2)
    assert [third.is_lost(name, ONE, now=3) for name in ("open", "ended", "restarted")] == [True, False, False]
    assert not third.is_lost("open", OTHER_CALLERS, now=3)
    assert not third.is_lost("open", ONE, now=11)


def step(sequence_id, model="model", name="name", starts=False, ends=False):
    return Infer(model, "", {}, 1, TargetOptions("cpu"), Precision.EXACT, SequenceStep(sequence_id, starts, ends, name))


def run(sequences, job):
    before = sequences.resume(job, time.monotonic())
    sequences.commit(job, before, before.state, time.monotonic(), ticket=0)


def test_a_new_worker_tells_a_lost_sequence_from_one_that_has_ended(file):
    first = Sequences(Limits(), file)
    for job in step("open", starts=True), step("open"), step("ended", starts=True), step("ended", ends=True):
        run(first, job)
    second = Sequences(Limits(), file)
    for job in step("open", name=""), step("open", model="the name's next"):
        with pytest.raises(SequenceLost):
            run(second, job)
    run(second, step("open", starts=True, ends=True))
    for job in step("open"), step("ended"):
        with pytest.raises(UnknownSequence):
            run(second, job)


def test_the_room_of_ended_and_expired_sequences_is_used_again(file):
    sizes = set()
    for now in range(0, 100, 20):
        listed = SequenceList(file, now)
        listed.add(f"left at {now}", ONE, expires=now + 10)
        for number in range(5):
            listed.add(str(number), ONE, expires=now + 10)
            listed.remove(str(number), ONE)
        sizes.add(os.fstat(file).st_size)
    assert len(sizes) == 1
