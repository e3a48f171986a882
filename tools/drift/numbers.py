"""Hold the warning `wrong_on_accelerator` against the real accelerator's numbers, on generated graphs.

Run `python -m tools.drift.numbers` after each upgrade of ai-edge-litert. It prints each graph that is wrong with no
warning or right with one, and exits with 1 if any is of the first kind. It needs a Vulkan driver.
"""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

import numpy as np
import typer

from litesplit.engine.mobile.comparison import distance
from litesplit.engine.mobile.float_weights import rounds_to_integers, with_float_weights
from litesplit.engine.mobile.samples import SignatureCall
from litesplit.engine.mobile.verify.accelerator.jobs import Hardware
from litesplit.engine.mobile.verify.accelerator.process import Accelerator
from litesplit.engine.options import Precision
from litesplit.engine.partition.plan import ML_DRIFT, make_plan
from litesplit.engine.partition.verdicts import NodeFault
from litesplit.engine.tensors.tolerances import QUANTIZED_TOLERANCE, TOLERANCES
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.writer import model_bytes
from tools.drift.fusions import generate_fusible
from tools.drift.graphs import SIGNATURE, Case, generate


class Result(StrEnum):
    RIGHT = "right"
    WARNED = "wrong, and warned of"
    MISSED = "wrong, with no warning"
    # Some faults show only for some values, such as negative ones.
    NOT_SHOWN = "right on this input, with a warning"
    NOT_RUN = "not claimed, refused or crashed"


def predicted(model: TfliteModel) -> list[NodeFault] | None:
    """The known faults of the main graph, or None if no node of it is claimed."""
    claimed = make_plan(model, ML_DRIFT, ML_DRIFT.defaults).splits[0].claimed
    return list(ML_DRIFT.wrong_answers(model.graphs[0], claimed)) if claimed else None


def is_wrong(case: Case, accelerator: Accelerator, original: Case | None = None) -> bool | None:
    """Whether the accelerator differs from the CPU's answer to this or the original, or None if either fails."""
    reference = original or case
    in_floats = model_bytes(with_float_weights(reference.model))
    runs = (case.content, case, Hardware.GPU_AND_CPU), (in_floats, reference, Hardware.CPU_REFERENCE)
    got, wanted = (
        accelerator.run(content, [SignatureCall(SIGNATURE, each.inputs)], hardware, seconds=60)
        for content, each, hardware in runs
    )
    if got.problem or wanted.problem:
        return None
    (signature,), tensors = case.model.signatures, case.model.graphs[0].tensors
    errors = [
        distance(got.outputs[0][name], wanted.outputs[0][name], tensors[index])
        for name, index in signature.outputs.items()
    ]
    tolerance = QUANTIZED_TOLERANCE if rounds_to_integers(case.model) else TOLERANCES[Precision.EXACT].reference
    return bool(got.rejected_work) or not np.max(errors) <= tolerance


def compare(case: Case, accelerator: Accelerator) -> Result:
    faults = predicted(case.model)
    if faults is None or (wrong := is_wrong(case, accelerator)) is None:
        return Result.NOT_RUN
    if wrong:
        return Result.WARNED if faults else Result.MISSED
    return Result.NOT_SHOWN if faults else Result.RIGHT


def case_of(seed: int, ops: Sequence[str] = ()) -> Case:
    """Odd seeds give chains that invite fusion, unless the operators are given."""
    return generate_fusible(seed) if seed % 2 and not ops else generate(seed, ops, plain=True)


def main(
    first: Annotated[int, typer.Option(help="The first seed.")] = 0,
    count: Annotated[int, typer.Option(help="How many graphs to try.")] = 1000,
    op: Annotated[list[str] | None, typer.Option(help="Use only these operators.")] = None,
) -> None:
    results: Counter[str] = Counter()
    with Accelerator() as accelerator:
        for seed in range(first, first + count):
            case = case_of(seed, op or ())
            result = compare(case, accelerator)
            results[result.value] += 1
            if result in (Result.MISSED, Result.NOT_SHOWN):
                slugs = [fault.slug for fault in predicted(case.model) or ()]
                print(f"seed {seed}: {result} {' '.join(slugs)}\n{case}\n", flush=True)
    print(dict(results.most_common()))
    raise typer.Exit(1 if results[Result.MISSED] else 0)


if __name__ == "__main__":
    typer.run(main)
