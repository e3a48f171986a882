"""The warning `overflows_in_fp16`: hazards that change a model's answers once its tensors are rounded to fp16."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from litesplit.engine.litert.normalize import normalize
from litesplit.engine.mobile.comparison import FP16_MAX, distance, doubt_about, score_outputs, top_choice
from litesplit.engine.mobile.input_kinds import PIXELS, float_range, is_float_picture
from litesplit.engine.mobile.ranges.hazards import Hazard, hazards, masked_rows
from litesplit.engine.mobile.ranges.measuring import Measurement, Ranges, answers_in_fp16, measure
from litesplit.engine.mobile.samples import SignatureCall
from litesplit.engine.options import Precision
from litesplit.engine.partition.report import Claims
from litesplit.engine.results.mobile import Fp16Cause
from litesplit.engine.results.partitions import PlanWarning, Report
from litesplit.engine.tensors.tolerances import TOLERANCES
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Signature, TfliteModel
from litesplit.engine.tflite.reader import NO_LIMITS, read_model
from litesplit.errors import ExecutionFault, NotRunnable, TooLarge

OVERFLOWS = "overflows_in_fp16"
RANDOM_INPUTS = (
    "The inputs were random, which shows little about fp16: real ones often reach larger values. Give a real input."
)
_LIMITS = {
    Fp16Cause.OVERFLOW: f"overflows in fp16, which holds at most {FP16_MAX:,.0f}",
    Fp16Cause.UNDERFLOW: "underflows in fp16, which loses values under 0.00006",
}


@dataclass(frozen=True, slots=True)
class Fp16Warning:
    cause: Fp16Cause
    warning: PlanWarning


@dataclass(frozen=True, slots=True)
class RangeCheck:
    found: Sequence[Fp16Warning] = ()
    # What the check could not show.
    notes: Sequence[str] = ()

    @property
    def warnings(self) -> tuple[PlanWarning, ...]:
        return tuple(each.warning for each in self.found)


def claims_of(report: Report) -> Claims:
    return {each.index: each.ops_to_replace for each in report.subgraphs if each.delegate_applies}


def check_ranges(model: TfliteModel, claims: Claims, calls: Sequence[SignatureCall] = ()) -> RangeCheck:
    """Check each signature on its calls, or on draws if it has none. LiteRT runs in this process."""
    model = normalize(model)
    found: list[Fp16Warning] = []
    notes: list[str] = []
    for signature in _with_floats(model, claims):
        own, claimed = [call for call in calls if call.signature == signature.key], set(claims[signature.subgraph])
        try:
            measured = measure(model, signature, own)
            harmful = _harmful(model, signature, measured, claimed)
            if not own and not harmful:
                notes += [RANDOM_INPUTS, *_on_raw_pixels(model, signature, measured.calls[0], claimed)]
        except (ExecutionFault, NotRunnable, TooLarge) as failure:
            if own:
                raise
            unmeasured = check_constants(
                model, {signature.subgraph: sorted(claimed)}, f"no random input runs. {failure}"
            )
            found += unmeasured.found
            notes += unmeasured.notes
        else:
            found += (_warning(each, signature.subgraph, is_drawn=not own) for each in harmful)
    return RangeCheck(tuple(dict.fromkeys(found)), tuple(dict.fromkeys(notes)))


def check_file(content: bytes, claims: Claims, calls: Sequence[SignatureCall]) -> RangeCheck:
    """`check_ranges` for another process, to which a model's views of its file cannot be sent."""
    return check_ranges(read_model(content, NO_LIMITS), claims, calls)


def check_constants(model: TfliteModel, claims: Claims, reason: str) -> RangeCheck:
    """What the file alone shows, where for this reason the model is not run."""
    model = normalize(model)
    subgraphs = {signature.subgraph for signature in _with_floats(model, claims)}
    found = tuple(
        _warning(hazard, index, is_drawn=False)
        for index in sorted(subgraphs)
        for hazard in hazards(model.graphs[index], Ranges(model.graphs[index]), set(claims[index]))
        if hazard.cause is Fp16Cause.OVERFLOW
    )
    return RangeCheck(found, [f"Only the constants were checked for fp16, since {reason}"] * bool(subgraphs))


def _with_floats(model: TfliteModel, claims: Claims) -> list[Signature]:
    """The signatures in which the GPU computes a float tensor."""

    def has_floats(index: int) -> bool:
        graph, claimed = model.graphs[index], set(claims.get(index, ()))
        computing = (node for node in graph.nodes if node.origin in claimed and "QUANTIZE" not in node.op)
        return any(tensor.dtype is DType.FLOAT32 for node in computing for tensor in graph.operands(node))

    return [signature for signature in model.entry_points if has_floats(signature.subgraph)]


def _harmful(model: TfliteModel, signature: Signature, measured: Measurement, claimed: set[int]) -> list[Hazard]:
    """The hazards, if an output moves too far in fp16. Many models have some that change nothing."""
    graph, ranges = model.graphs[signature.subgraph], measured.ranges
    found, masks = hazards(graph, ranges, claimed), masked_rows(graph, ranges, claimed)
    # The CPU's softmax is right on such a row in any precision, so rounding would not show this.
    if certain := [each for each in masks if each.node.inputs[0] in ranges.starting_masked]:
        return sorted(found + certain, key=lambda each: graph.nodes.index(each.node))
    if not (suspects := found or masks):
        return []
    scores = score_outputs(model, signature)
    for got, wanted in zip(answers_in_fp16(model, signature, measured, claimed), measured.answers, strict=True):
        for name, index in signature.outputs.items():
            compared = got[name], wanted[name], graph.tensors[index]
            top = top_choice(*compared) if name in scores else None
            error = max(distance(*compared), top.error if top else 0)
            if error > TOLERANCES[Precision.FP16].litert and not doubt_about(wanted[name]):
                return suspects
    return []


def _on_raw_pixels(model: TfliteModel, signature: Signature, drawn: SignatureCall, claimed: set[int]) -> list[str]:
    """A note if the model overflows on pixels from 0 to 255, where the file does not tell whether it takes those."""
    tensors = model.graphs[signature.subgraph].tensors
    pictures = {
        name: np.random.default_rng(0).uniform(*PIXELS, tensors[index].shape).astype(np.float32)
        for name, index in signature.inputs.items()
        if is_float_picture(tensors[index]) and not float_range(model, signature, index)
    }
    if not pictures:
        return []
    measured = measure(model, signature, [replace(drawn, inputs={**drawn.inputs, **pictures})])
    return [
        f"The file does not tell the range of {min(pictures)!r}. If it takes pixels from 0 to 255, and not values "
        f"near 1, then {each.node} {_LIMITS[each.cause]}: {each.condition}."
        for each in _harmful(model, signature, measured, claimed)[:1]
    ]


def _warning(hazard: Hazard, subgraph: int, is_drawn: bool) -> Fp16Warning:
    node = hazard.node
    start = "On random inputs, node" if is_drawn and not hazard.is_stored else "Node"
    message = f"{start} {node.origin} ({node.op}) {_LIMITS[hazard.cause]}: {hazard.condition}. {hazard.remedy}"
    kind = f"{hazard.cause} in {node.op}"
    warning = PlanWarning(code=OVERFLOWS, message=message, subgraph=subgraph, node=node.origin, kind=kind)
    return Fp16Warning(hazard.cause, warning)
