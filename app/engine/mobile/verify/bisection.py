"""Finding the first node that the accelerator computes wrongly.

Each probe is a model of its own: the first nodes of those that the accelerator took, fed with the CPU's values. Three
things keep a probe true to the real run.

- It holds only nodes that were taken. The accelerator takes one partition, the largest, so in a model that is merely
  cut short it may choose another and leave the wrong node to the CPU.
- It gives out only what the real partition gives out, and what none of its nodes reads. Making an inner tensor an
  output can undo a wrong fusion, and a tensor that is both an output and read again is itself a cause of faults.
- A wrong tensor at the cut counts only if the error is still there once its readers are added.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf

from litesplit.engine.mobile.samples import SignatureCall, signature_of
from litesplit.engine.mobile.verify.accelerator.jobs import Hardware
from litesplit.engine.mobile.verify.agreement import OutOfTime, Trial
from litesplit.engine.partition.constants import UNPACKING_OPS, constant_nodes
from litesplit.engine.results.mobile import Fp16Cause, WrongNode
from litesplit.engine.tflite.dtypes import OPAQUE, Array
from litesplit.engine.tflite.extract import extract
from litesplit.engine.tflite.graph import ABSENT, Graph, Signature, TfliteModel
from litesplit.engine.tflite.writer import write_model

_LONGEST_REPRODUCTION = 6


def claimed_nodes(trial: Trial, model: TfliteModel, subgraph: int) -> list[list[int]]:
    """The nodes that the accelerator takes of one graph, and then of those it calls. Empty where it does not tell."""
    graph = model.graphs[subgraph]
    is_alone = not subgraph and len(model.entry_points) == 1
    content = model.source if model.source and is_alone else write_model(extract(model, graph)[0])
    rounds = trial.accelerator.claims(content, max(len(each.nodes) for each in model.graphs), trial.seconds_left())
    if not trial.seconds_left():
        raise OutOfTime
    return rounds


def delegated_part(
    trial: Trial, model: TfliteModel, calls: Sequence[SignatureCall], names: Iterable[str]
) -> tuple[TfliteModel, list[SignatureCall], set[str]] | None:
    """The nodes that the accelerator takes as a model of their own, and calls of it with the CPU's values.

    The calls are of one signature. The set names the part's outputs that the outputs in `names` depend on.
    It is None where those nodes cannot be told or cut out.
    """
    signature = signature_of(model, calls[0].signature)
    search = _Search(trial, model, signature.subgraph, inputs={}, outputs=[signature.outputs[name] for name in names])
    called = (node for node in search.graph.nodes if node.subgraphs and not search.watched.isdisjoint(node.outputs))
    if search.claimed is None or any(called):
        return None
    piece = search.piece(search.suspects)
    probe_calls = []
    for call in calls:
        search.values = {index: call.inputs[name] for name, index in signature.inputs.items()}
        if not search.compute(piece.inputs):
            return None
        probe, made = search.runnable(piece)
        probe_calls += made
    return probe, probe_calls, {str(index) for index in piece.outputs if index in search.watched}


def first_wrong_node(
    trial: Trial,
    model: TfliteModel,
    subgraph: int,
    inputs: Mapping[int, Array],
    outputs: Iterable[int],
    out_of_range: Mapping[int, Fp16Cause] | None = None,
) -> WrongNode | None:
    """The first wrong node that these outputs depend on, in a graph or else in those it calls. Raises `OutOfTime`.

    `out_of_range` are the graph's nodes whose values are known to leave fp16, in running order.
    """
    search = _Search(trial, model, subgraph, inputs=inputs, outputs=outputs)
    return search.among(out_of_range or {}) or search.among_own_nodes() or search.among_called_graphs()


class _Search:
    def __init__(
        self, trial: Trial, model: TfliteModel, subgraph: int, *, inputs: Mapping[int, Array], outputs: Iterable[int]
    ) -> None:
        self.trial = replace(trial, compares_choices=False)
        self.model = model
        self.subgraph = subgraph
        self.graph = model.graphs[subgraph]
        self.values = dict(inputs)
        nodes = self.graph.nodes
        # The accelerator reads weights through these, so each probe keeps those of its nodes.
        self.unpacking = [i for i in sorted(constant_nodes(self.graph)) if nodes[i].op in UNPACKING_OPS]
        self.claimed = next(iter(claimed_nodes(trial, model, subgraph)), None)
        taken = set(range(len(nodes)) if self.claimed is None else self.claimed)
        self.suspects = sorted(taken.difference(self.unpacking))
        read_outside = (index for i, node in enumerate(nodes) if i not in taken for index in node.inputs)
        self.real_outputs = {*self.graph.outputs, *read_outside}
        self.watched = set(outputs)
        for node in reversed(nodes):
            if self.watched.intersection(node.outputs):
                self.watched.update(node.present_inputs)
        self.probed: dict[tuple[int, ...], dict[int, float] | None] = {}

    def among(self, out_of_range: Mapping[int, Fp16Cause]) -> WrongNode | None:
        """The first of these nodes that the outputs depend on.

        A bisection would pass it, since the nodes after an overflow can be right again for most values.
        """
        for index, cause in out_of_range.items():
            if not self.watched.isdisjoint((node := self.graph.nodes[index]).outputs):
                errors = self._probe(self.piece([index]), replace(self.trial, fixed_tolerance=0))
                error = inf if errors is None else max(errors.values(), default=0.0)
                return WrongNode(
                    subgraph=self.subgraph,
                    index=index,
                    op=node.op,
                    error=error if error < inf else None,
                    reproduced_by=[index] if errors and error > self.trial.tolerance else None,
                    cause=cause,
                )
        return None

    def among_own_nodes(self) -> WrongNode | None:
        right, every = 0, len(self.suspects)
        if not every or not self._wrong_tensors(self.suspects):
            return None
        while True:
            count = self._bisect(right, every)
            wrong = self._wrong_tensors(self.suspects[:count])
            assert wrong
            right = self._count_with_readers(count, wrong)
            if self._wrong_tensors(self.suspects[:right]) != {}:
                index = self.suspects[count - 1]
                error = largest if (largest := max(wrong.values())) < inf else None
                cause = Fp16Cause.OVERFLOW if error is None else Fp16Cause.ROUNDING
                return WrongNode(
                    subgraph=self.subgraph,
                    index=index,
                    op=self.graph.nodes[index].op,
                    error=error,
                    reproduced_by=self._reproduction(count),
                    cause=cause if self.trial.fp16 else None,
                )

    def among_called_graphs(self) -> WrongNode | None:
        """The first wrong node in a loop's body, on its first turn, or in either branch of a condition."""
        for position, node in enumerate(self.graph.nodes):
            if position in (self.claimed or ()) or self.watched.isdisjoint(node.outputs):
                continue
            for called in node.subgraphs:
                parameters = self.model.graphs[called].inputs
                # IF and CASE start with an operand that only chooses the branch.
                operands = node.inputs[len(node.inputs) - len(parameters) :]
                if len(operands) != len(parameters) or not self.compute(operands):
                    continue
                inputs = {parameter: self.values[x] for parameter, x in zip(parameters, operands, strict=True)}
                if found := first_wrong_node(self.trial, self.model, called, inputs, self.model.graphs[called].outputs):
                    return found
        return None

    def _bisect(self, right: int, wrong: int) -> int:
        """The least count of suspects that is wrong, between two known ones. A probe that cannot run is skipped."""
        untried = list(range(right + 1, wrong))
        while untried:
            count = untried.pop(len(untried) // 2)
            found = self._wrong_tensors(self.suspects[:count])
            if found:
                wrong, untried = count, [other for other in untried if other < count]
            elif found is not None:
                untried = [other for other in untried if other > count]
        return wrong

    def _count_with_readers(self, count: int, tensors: Mapping[int, float]) -> int:
        """How many suspects it takes for these tensors to be read as in the real run."""
        cut = tensors.keys() - self.real_outputs
        readers = (n for n, i in enumerate(self.suspects, 1) if cut.intersection(self.graph.nodes[i].inputs))
        return max([count, *readers]) if len(cut) == len(tensors) else count

    def _reproduction(self, count: int) -> list[int] | None:
        """The wrong node and the fewest of those before it that are wrong by themselves, if a few are enough."""
        *earlier, last = self.suspects[:count]
        chosen = [last]
        needed = set(self.graph.nodes[last].present_inputs)
        while not self._wrong_tensors(chosen):
            writer = next((i for i in earlier[::-1] if i < chosen[0] and needed & {*self.graph.nodes[i].outputs}), None)
            if writer is None or len(chosen) == _LONGEST_REPRODUCTION:
                return None
            chosen.insert(0, writer)
            needed.update(self.graph.nodes[writer].present_inputs)
        return chosen

    def _wrong_tensors(self, positions: Sequence[int]) -> dict[int, float] | None:
        """The wrong outputs of a probe of these nodes, with their errors, or None if it cannot run."""
        if (key := tuple(positions)) not in self.probed:
            self.probed[key] = self._probe(self.piece(positions), self.trial)
        return self.probed[key]

    def piece(self, positions: Sequence[int]) -> Graph:
        graph = self.graph
        nodes = [graph.nodes[position] for position in positions]
        read = {index for node in nodes for index in node.present_inputs}
        written = [index for node in nodes for index in node.outputs if index != ABSENT]
        outputs = [index for index in written if index in self.real_outputs or index not in read]
        for node in (graph.nodes[position] for position in reversed(self.unpacking)):
            if read.intersection(node.outputs):
                nodes.insert(0, node)
                read.update(node.present_inputs)
                written += node.outputs
        inputs = [index for index in sorted(read.difference(written)) if not graph.tensors[index].is_constant]
        outputs = [index for index in outputs if graph.tensors[index].dtype not in OPAQUE]
        return replace(graph, nodes=tuple(nodes), inputs=tuple(inputs), outputs=tuple(outputs))

    def _probe(self, piece: Graph, trial: Trial) -> dict[int, float] | None:
        if not self.compute(piece.inputs):
            return None
        probe, calls = self.runnable(piece)
        wanted = trial.run_in_time(probe, calls, Hardware.CPU)
        got = trial.run_in_time(probe, calls, Hardware.GPU_AND_CPU)
        if wanted.problem or got.problem or got.passed_limit:
            return None
        errors = trial.judge(probe, got, wanted)
        return {int(each.name): each.error for each in errors if each.is_wrong and int(each.name) in self.watched}

    def compute(self, tensors: Sequence[int]) -> bool:
        """Add the CPU's values of these tensors to `values`, and say whether it could compute them."""
        missing = tuple(index for index in dict.fromkeys(tensors) if index not in self.values)
        if not missing:
            return True
        if any(index == ABSENT or self.graph.tensors[index].dtype in OPAQUE for index in missing):
            return False
        outputs = tuple(dict.fromkeys((*self.graph.outputs, *missing)))
        outcome = self.trial.run_in_time(*self.runnable(replace(self.graph, outputs=outputs)), Hardware.CPU)
        for arrays in outcome.outputs:
            self.values.update({index: arrays[str(index)] for index in missing})
        return not outcome.problem

    def runnable(self, piece: Graph) -> tuple[TfliteModel, list[SignatureCall]]:
        """The piece as a model whose inputs and outputs are named by their indices in the graph, and its call."""
        small, kept = extract(self.model, piece)
        inputs, outputs = ({str(index): kept[index] for index in each} for each in (piece.inputs, piece.outputs))
        call = SignatureCall("probe", {str(index): self.values[index] for index in piece.inputs})
        return replace(small, signatures=(Signature(key="probe", subgraph=0, inputs=inputs, outputs=outputs),)), [call]
