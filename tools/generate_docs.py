"""Writes the docs that come from the code: `python -m tools.generate_docs`. A test fails while they are stale."""

from pathlib import Path

from litesplit.engine.mobile.fix.rewrites.registry import Rewrite, all_rewrites
from litesplit.engine.partition.delegates.operator_table import LITERT_GPU_RULES
from litesplit.engine.partition.delegates.rule_table import ANY as ANY_VERSION
from litesplit.engine.runtime.ops.registry import LEFT_TO_LITERT, LoweringVariant, variants
from litesplit.engine.runtime.ops.torch_dtypes import ANY
from litesplit.engine.runtime.passes.state import LIFTED_OPS
from litesplit.engine.tflite.dtypes import DType

OPERATORS = Path(__file__).parents[1] / "docs" / "operators.md"
REWRITES = OPERATORS.with_name("rewrites.md")
_HEAD = """# Operators

`make docs` writes this page from the registry of lowerings and the mobile delegate's table.

The types are those of an operator's data operand that torch computes on. LiteRT still decides which models are valid,
and takes fewer for some operators. Float operators also take quantised weights. An operator that is not listed, such
as a StableHLO one, runs on LiteRT. The last column gives the highest version that the mobile delegate knows.

| Operator | On torch | Quantised, bit for bit | On `litert-gpu` |
|---|---|---|---|
"""


_REWRITES_HEAD = """# Rewrites

`make docs` writes this page from the registry. [`fix`](fix.md) tries a node's rewrites in this order, which starts with
those that add least. Beside them it fixes input shapes, copies outputs that share a tensor, and drops the nodes that
nothing reads. Those marked "fp16" are for a model that is [wrong in half precision](fix.md#half-precision).

| Name | For | Does |
|---|---|---|
"""


def _types(registered: list[LoweringVariant], quantized: bool) -> str:
    types = set().union(*(variant.types for variant in registered if variant.quantized == quantized))
    if len(types) > len(ANY) - 5:
        missing = ", ".join(dtype for dtype in DType if dtype in ANY - types)
        return f"all but {missing}" if missing else "all numeric"
    return ", ".join(sorted(types, key=lambda dtype: (dtype.numpy.kind, dtype.bits)))


def operators_page() -> str:
    mobile, lines = {**LITERT_GPU_RULES.builtin, **LITERT_GPU_RULES.custom}, []
    for name in sorted({*variants(), *LEFT_TO_LITERT, *mobile}, key=str.lower):
        registered, row = variants().get(name, []), mobile.get(name)
        plain = (
            _types(registered, quantized=False) or f"no: {LEFT_TO_LITERT.get(name, 'LiteRT has no kernel to match')}"
        )
        version = "" if row is None else "any" if row.max_version == ANY_VERSION else row.max_version
        on_torch = "lifted into tensors" if name in LIFTED_OPS else plain
        lines.append(f"| {name} | {on_torch} | {_types(registered, quantized=True)} | {version} |\n")
    return _HEAD + "".join(lines)


def rewrites_page() -> str:
    def operators(rewrite: Rewrite) -> str:
        count = len(rewrite.ops)
        listed = "any" if not count else f"{count} operators" if count > 4 else ", ".join(sorted(rewrite.ops))
        return listed + " (fp16)" * rewrite.for_fp16

    return _REWRITES_HEAD + "".join(f"| `{each.name}` | {operators(each)} | {each.why} |\n" for each in all_rewrites())


if __name__ == "__main__":
    OPERATORS.write_text(operators_page())
    REWRITES.write_text(rewrites_page())
