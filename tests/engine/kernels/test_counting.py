"""Counting the instructions that a binary executes, and holding our kernels to their counts."""

import pytest

from benchmarks.instructions import MAX_CONVOLUTION, MAX_DEPTHWISE, counts_of, for_each_output, int8_layer
from benchmarks.sass import UnknownBranch, executed


def listing(*lines):
    return "\n".join(f"/*{16 * place:04x}*/ {line} ;" for place, line in enumerate(lines))


def test_a_loop_counts_once_for_each_turn_of_a_counter_in_two_words():
    sass = listing(
        "HFMA2.MMA R4, -RZ, RZ, 0, 1.9073486328125e-06",
        "MOV R5, RZ",
        "FFMA R8, R9, R10, R8",
        "IADD3 R4, P1, R4, 0x10, RZ",
        "IADD3.X R5, RZ, R5, RZ, P1, !PT",
        "ISETP.GE.U32.AND P0, PT, R4, 0x70, PT",
        "ISETP.GE.U32.AND.EX P0, PT, R5, RZ, PT, P0",
        "@!P0 BRA 0x20",
        "EXIT",
        "BRA 0x90",
    )
    # From 32 to 112 in steps of 16.
    assert (executed(sass)["FFMA"], executed(sass).total()) == (5, 2 + 5 * 6 + 1)


def test_a_program_takes_its_own_branch_and_skips_a_routine_for_rare_operands():
    sass = listing(
        "S2R R0, SR_CTAID.X",
        "ISETP.GT.U32.AND P0, PT, R0, 0x2, PT",
        "@P0 BRA 0x40",
        "STG.E desc[UR4][R2.64], R0",
        "@!P1 BRA 0x60",
        "CALL.REL.NOINC 0x70",
        "EXIT",
    )
    assert [executed(sass, program)["STG"] for program in (2, 3)] == [1, 0]
    assert "CALL" not in executed(sass)


def test_a_loop_on_loaded_values_is_not_guessed():
    sass = listing(
        "MOV R1, 0x1", "LDG.E.64 R0, desc[UR4][R2.64]", "ISETP.NE.AND P0, PT, R1, RZ, PT", "@P0 BRA 0x10", "EXIT"
    )
    with pytest.raises(UnknownBranch, match="depends on unknown values"):
        executed(sass)


@pytest.mark.parametrize(
    ("op", "opcode", "needed", "most"),
    [("DEPTHWISE_CONV_2D", "IDP", 5, MAX_DEPTHWISE), ("CONV_2D", "IGMMA", 9 * 128 / 32 / 64, MAX_CONVOLUTION)],
)
def test_a_layer_takes_few_instructions_and_all_its_products_are_counted(op, opcode, needed, most):
    """Nine taps are five pairs. A thread of the convolution has 64 outputs, and takes 32 terms of each at once."""
    (count,) = counts_of(int8_layer(op))
    assert count.by_opcode[opcode] / count.outputs == pytest.approx(needed)
    assert for_each_output([count]) <= most
