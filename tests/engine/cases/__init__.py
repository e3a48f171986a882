"""The table of operator cases. A test of an operator is a row in the module of its family."""

from tests.engine.cases import detection, elementwise, indexing, layers, movement, quantized, recurrent, reductions

CASES = [
    row
    for family in (detection, elementwise, indexing, layers, movement, quantized, recurrent, reductions)
    for row in family.CASES
]
