"""Unary operators on 8 or 16 bits. Each is a table, which LiteRT's own reference kernel fills at load time."""

from dataclasses import replace

import numpy as np
import torch

from litesplit.engine.litert.interpreter import LITERT_ERRORS, invoke, open_interpreter, open_without_delegates
from litesplit.engine.runtime.kernels.epilogue import Lookup
from litesplit.engine.runtime.ops.context import KernelOption, Op, Refused, Value, require
from litesplit.engine.runtime.ops.registry import lowers
from litesplit.engine.runtime.ops.routines.guards import take
from litesplit.engine.runtime.ops.routines.quantization import scale_of, zero_point_of
from litesplit.engine.runtime.ops.torch_dtypes import BYTES, NARROW, bounds, to_torch
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Graph, TfliteModel
from litesplit.engine.tflite.writer import write_model

TABULATED = (
    *("ABS", "ELU", "EXP", "GELU", "HARD_SWISH", "LEAKY_RELU", "LOG", "LOGISTIC", "NEG"),
    *("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "RSQRT", "SQRT", "TANH"),
)
# LiteRT fails the whole run on a negative operand of these.
_NOT_NEGATIVE = ("RSQRT", "SQRT")


def _tabulate(op: Op, codes: Array) -> torch.Tensor:
    tensors = tuple(replace(t, shape=codes.shape, shape_signature=None, data=None) for t in (op[0].spec, op.output))
    content = write_model(
        TfliteModel((Graph(tensors, (replace(op.node, inputs=(0,), outputs=(1,), version=1),), (0,), (1,)),))
    )
    try:
        # ELU has only one kernel, which the reference set leaves out.
        interpreter = (
            open_without_delegates(content) if op.node.op == "ELU" else open_interpreter(content, reference=True)
        )
        interpreter.allocate_tensors()
        return to_torch(invoke(interpreter, [0], [codes], [1])[0])
    except LITERT_ERRORS as error:
        raise Refused(f"LiteRT has no {op[0].dtype} form with these scales") from error


@lowers(*TABULATED, on=NARROW, quantized=True)
def table_lookup(op: Op) -> Value:
    require(scale_of(op[0].spec) > 0 and scale_of(op.output) > 0, "a scale is not above 0")
    (lowest, highest), zero = bounds(op[0].dtype), zero_point_of(op[0].spec)
    codes = np.arange(lowest, highest + 1)
    if op.node.op in _NOT_NEGATIVE:
        op.guard(lambda x: x < zero, op[0], message="an operand is negative")
        codes = np.maximum(codes, zero)
    table = op.prepare(lambda: _tabulate(op, codes.astype(op[0].dtype.numpy)))
    result = op.apply(lambda x, table: take(table, 0, x.int() - lowest), op[0], table)
    return op.offer(result, lambda: KernelOption(Lookup(lowest), [op[0]], table) if op[0].dtype in BYTES else None)
