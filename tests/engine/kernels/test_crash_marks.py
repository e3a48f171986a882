"""A kernel that ends its process is left out by the next, and a process that is only killed condemns none."""

import os
import signal
import time
from dataclasses import replace

import pytest

from litesplit.engine.runtime.backends.torch.own_kernels import crash_marks, toolchain
from litesplit.engine.runtime.backends.torch.own_kernels.crash_marks import CrashMarks
from litesplit.engine.runtime.kernels.launch import Launch
from litesplit.engine.runtime.kernels.windows import Depthwise
from litesplit.system.processes import Crashed, isolated
from tests.engine.harness import Engine, assert_same, oracle_for
from tests.engine.kernels.test_selection import BLOCK, RUN, timed
from tests.engine.stand_ins import HostGraphApi

KEY = "binary"


class FaultingCard(HostGraphApi):
    """Its depthwise kernel returns, as a launch does, and every later wait for the device then fails."""

    is_poisoned = False

    def run(self, launch, *args):
        self.is_poisoned |= isinstance(launch.kernel, Depthwise)
        return RUN(launch, *args)

    def synchronize(self):
        if self.is_poisoned:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.mark.parametrize("while_tuning", [False, True])
def test_a_kernel_that_faults_is_dropped_by_the_next_process(while_tuning, on_card, monkeypatch, tmp_path, caplog):
    def process(conditions="a card"):
        device = timed(on_card, tmp_path, conditions, card := FaultingCard())
        if while_tuning:
            device = replace(device, kernels=replace(device.kernels, timer=lambda work: len(work())))
        monkeypatch.setattr(Launch, "run", lambda *args: card.run(*args))
        engine = Engine(BLOCK.content, device)
        (row,) = engine.rows(BLOCK.samples[:1])
        assert_same(engine.outputs(row), oracle_for(BLOCK.content)(BLOCK.samples[0]))
        return row.ran[0], device.kernels.dropped

    with pytest.raises(RuntimeError, match="illegal memory access"):
        process()
    ran, dropped = process()
    assert (ran.fused_nodes, dropped, caplog.messages) == (3, 1, [ran.note])
    assert "(DEPTHWISE_CONV_2D) faulted in an earlier process (to try it again, delete tiles/marks" in ran.note
    assert len(list((tmp_path / "marks").iterdir())) == 1
    with pytest.raises(RuntimeError, match="illegal memory access"):
        process("another card")


def kill_while_trying(folder, once_it_says=b"started"):
    def run():
        with CrashMarks(folder).trying(KEY, lambda: None):
            while once_it_says not in [path.read_bytes() for path in folder.iterdir()]:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(Crashed, match="SIGKILL"):
        isolated(run, 60)


@pytest.fixture
def marks(tmp_path, monkeypatch):
    monkeypatch.setattr(crash_marks, "HUNG_SECONDS", 1e6)
    return CrashMarks(tmp_path)


def test_it_takes_two_kills_in_a_row_to_blame_a_binary(marks):
    for _ in range(2):
        with marks.trying(KEY, lambda: None):
            pass
        kill_while_trying(marks.folder)
        assert marks.blame(KEY) is None
    kill_while_trying(marks.folder)
    assert (marks.blame(KEY), marks.blame("another")) == ("was running when two earlier processes ended", None)


def test_a_hang_is_blamed_at_once_but_not_for_ever(marks, monkeypatch):
    monkeypatch.setattr(crash_marks, "HUNG_SECONDS", 0)
    kill_while_trying(marks.folder, b"hung")
    assert marks.blame(KEY) == "hung an earlier process"
    (path,) = marks.folder.iterdir()
    os.utime(path, (0, time.time() - crash_marks.KEPT_SECONDS - 1))
    assert (marks.blame(KEY), path.exists()) == (None, False)


def test_workers_that_are_trying_a_binary_now_do_not_blame_it(marks):
    with marks.trying(KEY, lambda: None), CrashMarks(marks.folder).trying(KEY, lambda: None):
        assert (len(list(marks.folder.iterdir())), CrashMarks(marks.folder).blame(KEY)) == (2, None)
    assert not list(marks.folder.iterdir())


def test_an_earlier_fault_or_an_interrupt_leaves_no_mark(marks):
    card = FaultingCard()
    with pytest.raises(KeyboardInterrupt), marks.trying(KEY, card.synchronize):
        raise KeyboardInterrupt
    card.is_poisoned = True
    with pytest.raises(RuntimeError, match="illegal"), marks.trying(KEY, card.synchronize):
        pass
    assert not list(marks.folder.iterdir())


def test_marks_hold_for_one_card_one_triton_and_one_source(monkeypatch, tmp_path):
    seen = [toolchain.conditions_on(card) for card in ("a card", "another")]
    monkeypatch.setattr(toolchain, "triton_version", lambda: "0.1")
    seen.append(toolchain.conditions_on("a card"))
    monkeypatch.setattr(toolchain.kernels, "__file__", str(tmp_path / "__init__.py"))
    (tmp_path / "source").mkdir()
    for source in "old", "new":
        (tmp_path / "source" / "windows.py").write_text(source)
        seen.append(toolchain.conditions_on("a card"))
    assert len(set(seen)) == 5
