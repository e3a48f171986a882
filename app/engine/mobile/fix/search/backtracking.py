"""Applying rewrites to the nodes that stand in a target's way, until none applies.

A rewrite may give nodes that are obstacles in their turn, and those are rewritten next. If one is there at the end, the
rewrite that made it is ruled out for that node and the search starts over, so that the next one gets its try.
"""

from collections.abc import Callable, Collection, Container, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from litesplit.engine.litert.evaluation import Evaluator
from litesplit.engine.mobile.fix.editing.pruning import without_dead_nodes
from litesplit.engine.mobile.fix.editing.site import Declined, Draft, Site, require, same_quantization
from litesplit.engine.mobile.fix.rewrites.constants import fold_constants
from litesplit.engine.mobile.fix.rewrites.registry import Cost, Rewrite, rewrite_of, rewrites_of
from litesplit.engine.mobile.fix.search.obstacles import Obstacles
from litesplit.engine.partition.verdicts import Cause, Verdict
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.extract import remapped_node
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, TfliteModel

ObstacleFinder = Callable[[TfliteModel, Sequence[Set[int]]], Obstacles]
_MAX_RESTARTS = 40
# How many rewrites may follow one another from one node of the file, in all and of those that add nodes.
_MAX_STEPS, _MAX_COSTLY_STEPS = 10, 4


@dataclass(frozen=True, slots=True)
class Lineage:
    """How a node came about: the node that the search began with, and each rewrite with the place among its nodes."""

    root: Node
    steps: tuple[tuple[Rewrite, int], ...] = ()

    def admits(self, rewrite: Rewrite) -> bool:
        costly = [step for step, _ in self.steps if step.cost is not Cost.NOTHING]
        has_room = rewrite.cost is Cost.NOTHING or (rewrite not in costly and len(costly) < _MAX_COSTLY_STEPS)
        return has_room and len(self.steps) < _MAX_STEPS

    def last_choice(self) -> "Choice | None":
        """The last rewrite that added nodes. One that costs nothing is worth having whatever comes of it."""
        for position, (rewrite, _) in reversed(list(enumerate(self.steps))):
            if rewrite.cost is not Cost.NOTHING:
                return replace(self, steps=self.steps[:position]), rewrite
        return None


Choice = tuple[Lineage, Rewrite]


@dataclass(frozen=True, slots=True)
class Change:
    """One use of a rewrite."""

    name: str
    why: str
    subgraph: int = 0
    # Of the node in the file, or None for a change to the model as a whole.
    origin: int | None = None


_DROP = Change("drop_dead_nodes", "Nothing reads the node.")


def rewrite_obstacles(
    model: TfliteModel, find_obstacles: ObstacleFinder, unsettled: Sequence[Set[int]], left_out: Collection[str] = ()
) -> tuple[TfliteModel, list[Change]]:
    """The rewritten model, and what was done. `unsettled` are each subgraph's tensors of unknown shape."""
    ruled_out: set[Choice] = set()
    evaluator = Evaluator()
    for _ in range(_MAX_RESTARTS):
        attempt = _Attempt(
            model=model,
            find_obstacles=find_obstacles,
            unsettled=[set(each) for each in unsettled],
            evaluator=evaluator,
            ruled_out=ruled_out,
            left_out=left_out,
        )
        if not (failed := attempt.run() - ruled_out):
            break
        ruled_out |= failed
    return attempt.model, attempt.changes


@dataclass(kw_only=True)
class _Attempt:
    model: TfliteModel
    find_obstacles: ObstacleFinder
    unsettled: list[set[int]]
    evaluator: Evaluator
    ruled_out: Set[Choice]
    left_out: Collection[str]
    lineages: dict[Node, Lineage] = field(default_factory=dict)
    masks: dict[int, set[int]] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)

    def run(self) -> set[Choice]:
        """Rewrite until nothing changes, and return the choices that led to an obstacle."""
        while True:
            obstacles = self.find_obstacles(self.model, self.unsettled)
            done = len(self.changes)
            graphs = list(self.model.graphs)
            for index in sorted(self.model.running_subgraphs & {subgraph for subgraph, _ in obstacles}):
                own = {position: refusal for (subgraph, position), refusal in obstacles.items() if subgraph == index}
                graphs[index] = self._rewritten(index, own)
            if len(self.changes) == done:
                break
            self.model = replace(self.model, graphs=tuple(graphs))
        failed = set()
        for (index, position), refusal in obstacles.items():
            graph = self.model.graphs[index]
            lineage = self.lineages.get(node := graph.nodes[position])
            if lineage and not _is_border(node, graph, refusal) and (choice := lineage.last_choice()):
                failed.add(choice)
        return failed

    def _rewritten(self, index: int, obstacles: Mapping[int, Verdict]) -> Graph:
        graph = self.model.graphs[index]
        masks = self.masks.setdefault(index, set())
        draft = Draft(self.model, index, unsettled=self.unsettled[index], masks=masks, evaluator=self.evaluator)
        live = set(without_dead_nodes(graph, draft.outputs).nodes)
        for position, original in enumerate(graph.nodes):
            lineage = self.lineages.get(original, Lineage(original))
            if original not in live:
                if position in obstacles:
                    self.changes.append(replace(_DROP, subgraph=index, origin=original.origin))
                continue
            node = draft.rewired(original)
            # A node with new operands is judged again first, but a chain of constants is folded at once.
            rewrite = None
            if position in obstacles and (node is original or _folds(node, draft)):
                rewrite = self._try_rewrites(draft, node, lineage, obstacles[position])
            elif node is not original and _folds(node, draft):
                rewrite = self._fold_onwards(draft, node)
            if rewrite:
                self.changes.append(Change(rewrite.name, rewrite.why, subgraph=index, origin=node.origin))
            else:
                self.lineages[node] = lineage
                draft.append(node)
        return draft.finished()

    def _fold_onwards(self, draft: Draft, node: Node) -> Rewrite | None:
        """Fold a node that reads what was just folded, or else the file would store every term of a sum."""
        fold = rewrite_of(fold_constants)
        before, after = (sum(draft.tensors[x].nbytes for x in side) for side in (node.present_inputs, node.outputs))
        may_fold = after <= before and not node.is_custom and fold.name not in self.left_out
        return fold if may_fold and replace_node(draft, node, fold) is not None else None

    def _try_rewrites(self, draft: Draft, node: Node, lineage: Lineage, refusal: Verdict) -> Rewrite | None:
        for rewrite in rewrites_of(node.op) if not node.is_custom else ():
            is_barred = rewrite.name in self.left_out or (lineage, rewrite) in self.ruled_out
            if is_barred or not lineage.admits(rewrite) or (rewrite.only_if_wrong and refusal):
                continue
            added = replace_node(draft, node, rewrite, lambda new: not _repeats(new, node, draft, refusal))
            if added is not None:
                steps = ((*lineage.steps, (rewrite, place)) for place in range(len(added)))
                self.lineages.update((new, Lineage(lineage.root, each)) for new, each in zip(added, steps, strict=True))
                return rewrite
        return None


def _folds(node: Node, draft: Draft) -> bool:
    return node.op != "DEQUANTIZE" and all(draft.tensors[x].is_constant for x in node.present_inputs)


def _repeats(new: Node, old: Node, draft: Draft, refusal: Verdict) -> bool:
    """Whether the new node is sure to be refused just as the old one was."""
    if new.op != old.op or not refusal or new.subgraphs:
        return False

    def types(node: Node) -> list[DType]:
        tensors = (draft.tensors[x] for x in (*node.present_inputs, *node.outputs))
        return [tensor.dtype for tensor in tensors if not tensor.is_constant]

    return refusal.cause is Cause.OPERATOR or (refusal.cause is Cause.TYPE and types(new) == types(old))


def _is_border(node: Node, graph: Graph, refusal: Verdict) -> bool:
    """Whether the node only converts to or from a tensor that must stay as it is, such as an input of rank 5."""
    if node.op == "CAST":
        return any(tensor.dtype is DType.INT64 for tensor in graph.operands(node))
    return node.op == "RESHAPE" and refusal is not None and refusal.cause is Cause.RANK


def replace_node(
    draft: Draft, node: Node, rewrite: Rewrite, is_useful: Callable[[Node], bool] = lambda _: True
) -> list[Node] | None:
    """Add the nodes that stand for `node` and return them, or leave the draft as it was and return None."""
    first_node = len(draft.nodes)
    first_tensor = len(draft.tensors)
    site = Site(draft, node)
    try:
        require(ABSENT not in node.outputs)
        require(rewrite.cost is Cost.NOTHING or draft.unsettled.isdisjoint(node.outputs))
        given = rewrite.function(site)
        results = [given] if isinstance(given, int) else list(given)
        require(len(results) == len(node.outputs))
        renamed, substitutes = dict[int, int](), dict[int, int]()
        for output, result in zip(node.outputs, results, strict=True):
            require(
                site.dtype(result) is site.dtype(output) and same_quantization(site.tensor(result), site.tensor(output))
            )
            x = result if rewrite.cost is Cost.NOTHING else site.reshape(result, site.shape(output))
            fits = output in draft.unsettled or x in draft.unsettled or site.shape(x) == site.shape(output)
            is_new = fits and x >= first_tensor and x in draft.writers and x not in renamed
            if is_new or output in draft.outputs:
                renamed[x if is_new else site.copy(x)] = output
            else:
                substitutes[output] = renamed.get(x, x)
        require(all(map(is_useful, draft.nodes[first_node:])))
    except Declined:
        draft.truncate(first_node, first_tensor)
        return None
    added = [remapped_node(new, renamed) for new in draft.nodes[first_node:]]
    draft.truncate(first_node, len(draft.tensors))
    for new in added:
        draft.append(new)
    draft.substitutes.update(substitutes | site.for_readers)
    draft.unsettled.update(output for x, output in renamed.items() if x in draft.unsettled)
    return added


def replace_nodes(draft: Draft, rewrite: Rewrite, chosen: Container[Node]) -> list[Node]:
    """Copy the whole graph into the draft, with the rewrite applied to the chosen nodes. Returns those it matched."""
    matched = []
    for node in draft.original.nodes:
        is_due = node in chosen and (not rewrite.ops or node.op in rewrite.ops)
        if is_due and replace_node(draft, draft.rewired(node), rewrite) is not None:
            matched.append(node)
        else:
            draft.append(draft.rewired(node))
    return matched
