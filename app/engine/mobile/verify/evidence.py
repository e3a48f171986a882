"""Which comparisons with the CPU prove something, and finding inputs for more of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from litesplit.engine.mobile.comparison import Doubt, doubt_about, fixed_outputs, gap
from litesplit.engine.mobile.samples import SignatureCall, drawn_calls, further_calls, output_tensor, signature_of
from litesplit.engine.mobile.verify.accelerator.jobs import AcceleratorRun, Hardware, Output
from litesplit.engine.mobile.verify.agreement import OutputError, Trial
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Signature, TfliteModel

Answers = Mapping[Output, Sequence[Array]]
_DRAWN_CALLS = 2
# An answer must be at least this many times nearer to the CPU's than the CPU's answer to another input is.
_NEARER = 2


def first_calls(trial: Trial, model: TfliteModel, signature: Signature, seed: int) -> list[SignatureCall]:
    """The first drawn calls that the CPU answers, if possible with no NaN."""
    drawn = drawn_calls(model, signature, seed)
    valid: list[SignatureCall] = []
    with_nan: list[SignatureCall] = []
    for call in drawn:
        outcome = trial.run_in_time(model, [call], Hardware.CPU)
        for outputs in outcome.outputs:
            (with_nan if Doubt.NAN in map(doubt_about, outputs.values()) else valid).append(call)
        if len(valid) == _DRAWN_CALLS or not outcome.compiles:
            break
    return valid or with_nan[:_DRAWN_CALLS] or drawn[1:2]


def helpful_calls(
    trial: Trial, model: TfliteModel, doubted: Iterable[Output], answers: Answers, seed: int
) -> list[SignatureCall]:
    """Further drawn calls to which the CPU gives new and usable answers in these outputs."""
    known = {output: [x for x in answers[output] if not doubt_about(x)] for output in doubted}
    missing = dict.fromkeys(known, _DRAWN_CALLS)
    chosen = []
    for key in dict.fromkeys(key for key, _ in known):
        for call in further_calls(model, signature_of(model, key), seed):
            if not (wanted := [output for output, count in missing.items() if count and output[0] == key]):
                break
            found = trial.run_in_time(model, [call], Hardware.CPU).answers_by_output()
            gains = [x for x in wanted if found[x] and _is_new(model, x, found[x][0], known[x])]
            for output in gains:
                known[output] += found[output]
                missing[output] -= 1
            chosen += [call] * bool(gains)
    return chosen


def _is_new(model: TfliteModel, output: Output, answer: Array, known: Sequence[Array]) -> bool:
    return not doubt_about(answer) and all(gap(answer, other, output_tensor(model, *output)) for other in known)


def with_doubts(
    trial: Trial, model: TfliteModel, errors: Sequence[OutputError], *, got: AcceleratorRun, others: Answers
) -> list[OutputError]:
    """The errors, each with the reason why its being small proves nothing, if there is one.

    `others` are the CPU's answers to inputs that the accelerator did not run.
    """
    fixed = {(each.key, name) for each in model.entry_points for name in fixed_outputs(model, each)}
    doubts: dict[tuple[int, str], Doubt | None] = {}
    usable: defaultdict[Output, dict[int, Array]] = defaultdict(dict)
    for each in errors:
        assert each.reference is not None
        doubt = each.doubt if each.doubt is Doubt.UNSTABLE else doubt_about(each.reference)
        doubts[each.call, each.name] = doubt
        if not doubt:
            usable[each.output][each.call] = each.reference
    for (key, name), references in usable.items():
        ours, theirs = [got.outputs[position][name] for position in references], list(references.values())
        tensor = output_tensor(model, key, name)
        # A buffer that was never written holds zeros too, so those count only beside an answer that was compared.
        is_blank = theirs[0].dtype.kind == "f" and not theirs[0].any()
        contrasts = [*theirs, *(() if is_blank else others.get((key, name), ()))]
        spread = max(gap(theirs[0], other, tensor) for other in contrasts)
        error = max(map(partial(gap, tensor=tensor), ours, theirs)) if trial.fixed_tolerance is None else 0
        if (key, name) not in fixed and not spread > _NEARER * error:
            doubts |= {(position, name): Doubt.CONSTANT for position in references}
    return [each if each.is_wrong else replace(each, doubt=doubts[each.call, each.name]) for each in errors]


def decisive(errors: Iterable[OutputError]) -> dict[Output, OutputError]:
    """For each output its worst wrong error, or else its worst that proves something, or else a doubted one."""
    ranked = sorted(errors, key=lambda each: (each.is_wrong, not each.doubt, each.error))
    return dict(sorted({each.output: each for each in ranked}.items()))
