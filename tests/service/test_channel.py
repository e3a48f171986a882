import os
import socket
from contextlib import closing, contextmanager

import numpy as np
import psutil
from hypothesis import given, settings
from hypothesis import strategies as st

from litesplit.workers.ipc.channel import CallerChannel, WorkerChannel
from litesplit.workers.ipc.messages import Call, Describe, Reply
from litesplit.workers.ipc.shared_memory import STEP_BYTES, Arena, map_memory_file, offset_in

sizes = st.sampled_from([0, 100, 20_000, 700_001, 1_500_000, 5_000_000])


@contextmanager
def new_arena(size):
    arena = Arena(size)
    try:
        yield arena
    finally:
        os.close(arena.descriptor)


@contextmanager
def connected(arena_bytes=4 << 20):
    near, far = socket.socketpair()
    with (
        new_arena(arena_bytes) as arena,
        closing(CallerChannel(near, arena)) as ours,
        closing(WorkerChannel(far, map_memory_file(os.dup(arena.descriptor)))) as theirs,
    ):
        yield arena, ours, theirs


def delivered(sender, receiver):
    while not (received := list(receiver.receive())):
        sender.flush()
    ((message, _),) = received
    return message


@settings(max_examples=60)
@given(st.lists(st.tuples(sizes, st.sampled_from(["queue", "flush", "read", "file"])), max_size=25))
def test_messages_arrive_whole_and_in_order_however_far_the_reader_lags(steps):
    open_before = psutil.Process().num_fds()
    with connected() as (arena, ours, theirs):
        sent, received, lent = [], [], []
        for number, (size, then) in enumerate([*steps, (1, "read")]):
            sent.append((np.full(size, number, np.uint8), then == "file"))
            lent += ours.send(Reply(number, sent[-1][0]), 0 if then == "file" else None)
            if then != "queue":
                ours.flush()
            while then == "read" and len(received) < len(sent):
                received += theirs.receive()
                ours.flush()
        got = [(message.result.tobytes(), file is not None) for message, file in received]
        assert got == [(x.tobytes(), has_file) for x, has_file in sent]
    for file in filter(None, (file for _, file in received)):
        os.close(file)
    del arena, ours, theirs, received, lent
    assert psutil.Process().num_fds() <= open_before


def test_a_caller_copies_a_large_message_over_several_flushes():
    with connected() as (_, ours, theirs):
        ours.send(Reply(0, x := np.arange(STEP_BYTES * 3 // 8)))
        assert [ours.flush() for _ in range(3)] == [False, False, True]
        assert np.array_equal(delivered(ours, theirs).result, x)
        ours.send(Reply(0, inline := x.tobytes()))
        assert delivered(ours, theirs).result == inline


def test_what_one_worker_writes_to_a_slot_is_sent_on_from_there():
    with connected() as (arena, ours, theirs):
        lent = ours.send(Call(0, Describe("m"), 0, 0, reply_slot=arena.allocate(200_000)[1]))
        call = delivered(ours, theirs)
        theirs.send(Reply(0, [x := np.arange(20_000), too_large := np.ones(50_000)]), call.reply_slot)
        fitting, other = delivered(theirs, ours).result
        assert np.array_equal(fitting, x) and np.array_equal(other, too_large)
        assert (offset_in(arena.memory, fitting), offset_in(arena.memory, other)) == (0, None)
        del lent
        assert arena.allocate(64)[0] == 200_000, "the reply keeps its slot"
        ours.send(Reply(1, fitting[8:]))
        assert offset_in(theirs.arena, delivered(ours, theirs).result) == 64


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 20)), max_size=60))
def test_slots_never_overlap_while_a_view_lives_and_all_room_comes_back(steps):
    with new_arena(1 << 14) as arena:
        views = {}
        for number, (size, dropped) in enumerate(steps):
            if found := arena.allocate(size):
                views[number] = np.ndarray((1, size), np.uint8, found[1])[0][:, None]
                views[number][...] = number
            del found
            if dropped < len(views):
                del views[list(views)[dropped]]
            assert all((view == owner).all() for owner, view in views.items())
        views.clear()
        assert arena.allocate(1 << 14)[0] == 0
