"""Checking in LiteRT that a rewritten model gives its original's answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import inf

from litesplit.engine.litert.interpreter import (
    LITERT_ERRORS,
    call_signature,
    explain,
    is_from_xnnpack,
    open_interpreter,
)
from litesplit.engine.litert.kernel_sets import needs_reference, needs_xnnpack
from litesplit.engine.litert.normalize import normalize
from litesplit.engine.litert.workarounds import with_cleared_slots
from litesplit.engine.mobile.comparison import Doubt, doubt_about, fixed_outputs
from litesplit.engine.mobile.float_weights import dynamic_range_layers, with_float_weights
from litesplit.engine.mobile.ranges.pieces import can_be_cut, run_in_pieces
from litesplit.engine.mobile.samples import (
    SignatureCall,
    drawn_calls,
    fitted,
    further_calls,
    signature_of,
)
from litesplit.engine.tensors.measuring import relative_error
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import Signature, TfliteModel
from litesplit.engine.tflite.writer import model_bytes
from litesplit.errors import ExecutionFault

_FLOAT_TOLERANCE = 1e-4
_DRAWN_CALLS = 3
# XNNPACK copies the weights, so a larger file is checked on LiteRT's own kernels.
_MAX_XNNPACK_BYTES = 32 << 20
Outputs = dict[str, Array]


@dataclass(frozen=True, slots=True)
class Deviation:
    # The largest relative error of any output.
    error: float
    # None if every output is within its tolerance.
    problem: str | None


class Original:
    """The original's answers on seeded inputs and on the user's."""

    def __init__(self, model: TfliteModel, shaped: TfliteModel, given: Sequence[SignatureCall]) -> None:
        """`shaped` is the model with the input shapes that the rewritten one will have."""
        graphs = [model.graphs[each.subgraph] for each in model.entry_points]
        is_integer = any(needs_reference(model, graph) for graph in graphs)
        is_small = len(model.source or b"") <= _MAX_XNNPACK_BYTES
        xnnpack = is_small or any(needs_xnnpack(model, graph) for graph in graphs)
        self.runner = partial(_Runner, reference=is_integer, xnnpack=xnnpack)
        self.model = model
        self._failure: ExecutionFault | None = None
        run = self.runner(model)
        self.answers = [(call, run(call)) for call in given]
        for signature in shaped.entry_points:
            wanted = len(self.answers) + _DRAWN_CALLS
            drawn = [drawn_calls(shaped, signature, seed) for seed in range(2)]
            for call in (call for calls in zip(*drawn, strict=True) for call in calls):
                if len(self.answers) < wanted:
                    run = self._try(run, call)
            if all(call.signature != signature.key for call, _ in self.answers):
                raise ExecutionFault(
                    f"No drawn input runs, so nothing could be checked: give a real one. {self._failure}"
                )
            for call in further_calls(shaped, signature, 0):
                if not self._doubt_about(signature):
                    break
                run = self._try(run, call)
        # Why these answers could not show a rewritten model to be wrong, as a clause, or None.
        self.doubt = next(filter(None, map(self._doubt_about, shaped.entry_points)), None)

    def _doubt_about(self, signature: Signature) -> str | None:
        own = [x for call, x in self.answers if call.signature == signature.key]
        fixed = fixed_outputs(self.model, signature)
        changes = False
        for name in signature.outputs:
            doubts = [doubt_about(outputs[name]) for outputs in own]
            if all(doubts) and Doubt.EMPTY not in doubts and name not in fixed:
                return f"on every input that was tried, the original's {name!r} {doubts[0]}. Give a typical input"
            usable = [outputs[name] for outputs, doubt in zip(own, doubts, strict=True) if not doubt]
            changes |= any(relative_error(other, usable[0]) > _FLOAT_TOLERANCE for other in usable)
        if changes or fixed == signature.outputs.keys():
            return None
        return "the original gives the same answer to every input that was tried. Give a typical input"

    def _try(self, run: "_Runner", call: SignatureCall) -> "_Runner":
        """Add the call if the original answers it. Returns the runner to go on with."""
        try:
            self.answers.append((call, run(call)))
        except ExecutionFault as fault:
            self._failure = fault
            # The failed call may have changed the state.
            run = self.runner(self.model)
            self.answers = [(earlier, run(earlier)) for earlier, _ in self.answers]
        return run

    def difference(self, model: TfliteModel, tail: TfliteModel | None = None) -> Deviation:
        """How far the model's answers lie from these. Integers must be equal, as must floats only dequantised."""
        try:
            runners = [self.runner(each) for each in (model, tail) if each]
            worst = 0.0
            for call, wanted in self.answers:
                values = dict(call.inputs)
                for run in runners:
                    values |= run(SignatureCall(call.signature, values))
                for name, right in wanted.items():
                    worst = max(worst, error := relative_error(values[name], right))
                    if error > (0 if self._is_exact(call.signature, name, right) else _FLOAT_TOLERANCE):
                        return Deviation(worst, f"the output {name!r} then differs by {error:.2g} in LiteRT")
        except ExecutionFault as fault:
            return Deviation(inf, f"LiteRT then fails: {fault}".rstrip("."))
        return Deviation(worst, None)

    def _is_exact(self, key: str, name: str, right: Array) -> bool:
        signature = signature_of(self.model, key)
        graph, output = self.model.graphs[signature.subgraph], signature.outputs[name]
        writer = next((node for node in graph.nodes if output in node.outputs), None)
        is_widened = writer and writer.op == "DEQUANTIZE" and graph.tensors[writer.inputs[0]].dtype is not DType.FLOAT16
        return right.dtype.kind in "iubO" or bool(is_widened)


class _Runner:
    """One interpreter, which keeps its state from call to call. Dynamic-range layers compute in floats."""

    def __init__(self, model: TfliteModel, reference: bool, xnnpack: bool) -> None:
        self.model = model
        self.reference = reference
        self.xnnpack = xnnpack
        self.interpreter = None
        self.cleared = with_cleared_slots(model)
        # Widened all at once, the weights of a dynamic-range model would take several times the file's size.
        self.runs_in_pieces = dynamic_range_layers(model) and not reference and all(map(can_be_cut, model.graphs))

    def __call__(self, call: SignatureCall) -> Outputs:
        signature = signature_of(self.model, call.signature)
        if self.runs_in_pieces:
            return run_in_pieces(normalize(self.cleared), signature, [fitted(self.model, call)])[0]
        try:
            if not self.interpreter:
                content = model_bytes(with_float_weights(self.cleared))
                self.interpreter = open_interpreter(content, self.reference, xnnpack=self.xnnpack)
            return call_signature(self.interpreter, signature, fitted(self.model, call).inputs)
        except LITERT_ERRORS as error:
            if self.xnnpack and is_from_xnnpack(error):
                self.interpreter = None
                self.xnnpack = False
                return self(call)
            where = explain(error, self.model.graphs[signature.subgraph].nodes)
            raise ExecutionFault(f"The inputs do not fit {where}.") from error
