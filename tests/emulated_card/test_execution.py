"""What the emulated card catches, and how its threads branch and meet."""

import numpy as np
import pytest

from tests.emulated_card.errors import Fault
from tests.emulated_card.snippets import THREADS, run

NUMBERS = np.arange(THREADS)
POISON = 0xDBDBDBDB


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("ld.global.b32 d, [own+4]", "out of bounds"),
        ("ld.global.b8 d, [own+-1]", "out of bounds"),
        ("st.global.b8 [own+4], thread", "out of bounds"),
        ("ld.shared.b32 d, [shared+4]", "out of bounds"),
        ("st.shared.b32 [shared+-4], thread", "out of bounds"),
        ("cp.async.ca.shared.global [shared], [own+4], 4", "out of bounds"),
        ("ld.global.b16 d, [own+1]", "not aligned to 2"),
        ("st.shared.v2.b32 [shared], {a, b}", "not aligned to 8"),
        ("setp.lt.u32 p, thread, 5; @p shfl.sync.bfly.b32 d, thread, 1, 31, -1", "part of a warp"),
    ],
)
def test_a_fault_stops_the_kernel_and_names_the_instruction(code, problem):
    with pytest.raises(Fault, match=problem) as fault:
        run(f"{code};")
    assert code.split("@p")[-1] in str(fault.value)


def test_a_thread_that_is_masked_out_may_hold_any_address_and_keeps_its_register():
    words = run("mov.b32 d, 7; setp.ge.u32 p, thread, 60; @!p ld.global.b32 d, [own+16];")
    np.testing.assert_array_equal(words, [*range(4, THREADS), 7, 7, 7, 7])


def test_a_parameter_s_name_stands_for_its_address():
    words = run("mov.b32 a, words; ld.param.b64 w, [a]; ld.global.b32 d, [w+12];")
    assert set(words) == {3}


@pytest.mark.parametrize("code", ["mov.b32 d, a;", "ld.shared.b32 d, [shared];"])
def test_what_was_never_written_is_poison(code):
    assert set(run(code)) == {POISON}


@pytest.mark.parametrize(("groups_left", "wanted"), [(0, NUMBERS), (1, POISON)])
def test_an_asynchronous_copy_arrives_only_once_it_is_waited_for(groups_left, wanted):
    code = f"""
        st.shared.b32 [shared], 0;
        cp.async.ca.shared.global [shared], [own], 4;
        cp.async.commit_group;
        cp.async.wait_group {groups_left};
        ld.shared.b32 d, [shared];
    """
    np.testing.assert_array_equal(run(code), wanted)


def test_each_thread_goes_round_a_loop_as_often_as_it_must():
    code = """
        mov.b32 d, 0;
        mov.b32 a, thread;
    again:
        add.s32 d, d, a;
        sub.s32 a, a, 1;
        setp.gt.s32 p, a, 0;
        @p bra again;
    """
    np.testing.assert_array_equal(run(code), NUMBERS.cumsum())


def test_a_barrier_waits_for_threads_whose_code_lies_after_it():
    code = """
        setp.ge.u32 p, thread, 32;
        @p bra write;
        st.shared.b32 [shared], thread;
    meet:
        bar.sync 0;
        xor.b32 shared, shared, 128;
        ld.shared.b32 d, [shared];
        bra end;
    write:
        st.shared.b32 [shared], thread;
        bra meet;
    end:
    """
    np.testing.assert_array_equal(run(code), NUMBERS ^ 32)
