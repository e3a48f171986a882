import os
import socket

import numpy as np
import psutil
from hypothesis import given, settings
from hypothesis import strategies as st

from litesplit.workers.ipc.channel import Channel
from litesplit.workers.ipc.shared_memory import STEP_BYTES

sizes = st.sampled_from([0, 100, 20_000, 700_001, 1_500_000, 5_000_000])


@settings(max_examples=60)
@given(st.lists(st.tuples(sizes, st.sampled_from(["queue", "flush", "read", "file"])), max_size=25))
def test_messages_arrive_whole_and_in_order_however_far_the_reader_lags(steps):
    (ours, theirs), sent, received = map(Channel, socket.socketpair()), [], []
    open_before = psutil.Process().num_fds()
    for number, (size, then) in enumerate([*steps, (1, "read")]):
        sent.append((np.full(size, number, np.uint8), then == "file"))
        ours.send(sent[-1][0], 0 if then == "file" else None)
        if then != "queue":
            ours.flush()
        while then == "read" and len(received) < len(sent):
            received += theirs.receive()
            ours.flush()
    assert [(x.tobytes(), file is not None) for x, file in received] == [(x.tobytes(), has) for x, has in sent]
    for file in filter(None, (file for _, file in received)):
        os.close(file)
    ours.close()
    theirs.close()
    del ours, theirs, received
    assert psutil.Process().num_fds() <= open_before - 2


def test_a_paced_end_copies_a_large_message_over_several_flushes():
    near, far = socket.socketpair()
    ours, theirs, x = Channel(near, is_paced=True), Channel(far), np.arange(STEP_BYTES * 3 // 8)
    ours.send(x)
    assert [ours.flush() for _ in range(3)] == [False, False, True]
    ((got, _),) = theirs.receive()
    assert np.array_equal(got, x)
    ours.send(inline := x.tobytes())
    while not (received := list(theirs.receive())):
        ours.flush()
    assert received == [(inline, None)]
    ours.close()
    theirs.close()
