"""Operator names and option tables, taken from LiteRT's own schema bindings."""

import re
from enum import IntEnum
from functools import cache
from typing import Any

from ai_edge_litert import schema_py_generated as bindings

from litesplit.engine.tflite.dtypes import DType

RESHAPING = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
FILE_IDENTIFIER = b"TFL3"
TENSOR_TYPES: list[DType] = [dtype for dtype in DType if dtype is not DType.UNKNOWN]
OPERATOR_CODES: dict[str, int] = {name: code for name, code in vars(bindings.BuiltinOperator).items() if name.isupper()}
OPERATOR_NAMES = {code: name for name, code in OPERATOR_CODES.items()}
# Followed by its code, the name of an operator that is newer than this schema.
UNKNOWN_OPERATOR = "BUILTIN_"


class Padding(IntEnum):
    SAME = 0
    VALID = 1


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5


class MirrorMode(IntEnum):
    REFLECT = 0
    SYMMETRIC = 1


class LstmKernel(IntEnum):
    FULL = 0
    BASIC = 1


class OptionsTable:
    """A table of the schema that holds an operator's options, with its fields in snake case."""

    def __init__(self, name: str, in_second_union: bool, tag: int) -> None:
        self.name = name
        # Operators have two option unions, because the first ran out of tags.
        self.in_second_union = in_second_union
        self.tag = tag
        self.binding = getattr(bindings, name + "T")
        fields = vars(self.binding())
        # From our name of each field to the binding's.
        self.attributes = {re.sub("([A-Z])", r"_\1", attribute).lower(): attribute for attribute in fields}
        self.defaults: dict[str, Any] = {ours: fields[theirs] for ours, theirs in self.attributes.items()}

    @property
    def zeros(self) -> dict[str, Any]:
        """The options that LiteRT assumes for a node without this table."""
        return {name: None if default is None else 0 for name, default in self.defaults.items()}


# Any other operator's table is named after it.
_SHARED_TABLES = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL"), "Reducer"),
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"), "Random"),
    "CONV_3D_TRANSPOSE": "Conv3D",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}

TABLES_BY_NAME = {
    name: OptionsTable(name, union is bindings.BuiltinOptions2, tag)
    for union in (bindings.BuiltinOptions, bindings.BuiltinOptions2)
    for name, tag in vars(union).items()
    if name.endswith("Options")
}
TABLES_BY_TAG = {(table.in_second_union, table.tag): table for table in TABLES_BY_NAME.values()}
_BY_LOWER_NAME = {name.lower(): table for name, table in TABLES_BY_NAME.items()}


@cache
def options_table(op: str) -> OptionsTable | None:
    """The table that holds a built-in operator's options, or None if it takes none."""
    return _BY_LOWER_NAME.get(_SHARED_TABLES.get(op, op).replace("_", "").lower() + "options")
