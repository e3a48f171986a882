"""Keeping tensors inside the range of fp16, by holding them times a constant that later nodes undo.

One pass follows each tensor's scale through the graph. A layer or a constant takes up a change of scale for free, sums
and moves keep it, products multiply scales, and a norm cancels them. Anything else reads true values, by way of a MUL.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from math import floor, isclose, log2, prod

from litesplit.engine.mobile.comparison import FP16_MAX
from litesplit.engine.mobile.fix.editing.site import Draft, Site
from litesplit.engine.mobile.ranges.hazards import MOVING
from litesplit.engine.mobile.ranges.measuring import FP16_MIN, NEAR_FP16_MAX, Ranges
from litesplit.engine.partition.delegates.conditions import COMPARISONS
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT, Node
from litesplit.engine.tflite.schema import Activation

SCALE_INTO_RANGE = "scale_into_range"
WHY_SCALED = (
    "Values that pass the range of fp16, as in a residual stream or a sum, are scaled in the weights that write them, "
    "and later nodes undo that. The scale leaves room for 8 times the values that were seen."
)
# Values are scaled once they come near the most that fp16 holds, and then to under this.
_SCALED_TOP = 2.0**13
# Under this, most of a layer's weights would lose bits.
_LEAST_WEIGHT_PEAK = 2.0**-10
# A constant that other nodes read too is stored again only up to this size.
_MOST_COPIED_BYTES = 1 << 16
# With all float operands at one scale, the result has that scale, or is no float.
_KEEPING = MOVING | {
    *("ADD", "SUB", "MAXIMUM", "MINIMUM", "ABS", "NEG", "RELU", "LEAKY_RELU", "CUMSUM", "RESIZE_BILINEAR"),
    *("MEAN", "REDUCE_MAX", "REDUCE_MIN", "MAX_POOL_2D", "AVERAGE_POOL_2D", "ARG_MAX", "ARG_MIN", *COMPARISONS),
}
# The power to which the scale of each operand enters that of the result, by its place.
_POWERS: dict[str, dict[int, float]] = {
    **{op: {0: 1, 1: 1} for op in ("MUL", "BATCH_MATMUL", "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")},
    "TRANSPOSE_CONV": {1: 1, 2: 1},
    "EMBEDDING_LOOKUP": {1: 1},
    "GATHER": {0: 1},
    "DIV": {0: 1, 1: -1},
    "SUM": {0: 1},
    "SQUARE": {0: 2},
    "SQUARED_DIFFERENCE": {0: 1, 1: 1},
    "SQRT": {0: 0.5},
    "RSQRT": {0: -0.5},
}
_BIASES = {"FULLY_CONNECTED": 2, "CONV_2D": 2, "DEPTHWISE_CONV_2D": 2, "TRANSPOSE_CONV": 3}


def scale_into_range(draft: Draft, ranges: Ranges, exempt: Container[int]) -> list[Node]:
    """Copy the graph into the draft, and return the nodes that changed. `exempt` tensors may hold any values."""
    scaler = _Scaler(draft, ranges, exempt)
    return [node for node in draft.original.nodes if scaler.copy(node)]


def _power_of_two(at_most: float) -> float:
    return float(2.0 ** floor(log2(at_most)))


class _Scaler:
    def __init__(self, draft: Draft, ranges: Ranges, exempt: Container[int]) -> None:
        self.draft = draft
        self.ranges = ranges
        self.exempt = exempt
        # The scale of each tensor that has one, and the tensors that hold its values at any scale.
        self.scales: dict[int, float] = {}
        self.copies: dict[tuple[int, float], int] = {}
        # Tensors that are added to each other or moved form a group, which has one scale where it can.
        self.parents: dict[int, int] = {}
        for node in draft.original.nodes:
            if self._keeps_scale(node) or node.op == "SQUARED_DIFFERENCE":
                members = self._floats((*node.inputs, *node.outputs) if self._keeps_scale(node) else node.inputs)
                computed = [self._group(x) for x in members if not draft.tensors[x].is_constant]
                self.parents.update((group, computed[0]) for group in computed if group != computed[0])
        self.group_peaks: dict[int, float] = {}
        self.group_scales: dict[int, float] = {}
        for x in (x for x in list(ranges) if not draft.tensors[x].is_constant):
            self.group_peaks[self._group(x)] = max(self.group_peaks.get(self._group(x), 0), self._peak(x))

    def _floats(self, tensors: Sequence[int]) -> list[int]:
        return [x for x in tensors if x != ABSENT and self.draft.tensors[x].dtype is DType.FLOAT32]

    def _group(self, x: int) -> int:
        while x in self.parents:
            x = self.parents[x]
        return x

    def _peak(self, x: int) -> float:
        return 0.0 if x in self.exempt else self.ranges[x].peak

    def _is_linear(self, node: Node) -> bool:
        is_plain = node.options.get("fused_activation_function", 0) in (Activation.NONE, Activation.RELU)
        return is_plain and not node.is_custom and self.draft.unsettled.isdisjoint((*node.inputs, *node.outputs))

    def _keeps_scale(self, node: Node) -> bool:
        is_table = node.op == "GATHER" and self.draft.tensors[node.inputs[0]].is_constant
        return node.op in _KEEPING and self._is_linear(node) and not is_table

    def _fitting(self, x: int, scale: float, peak: float) -> float:
        """That scale if values of this peak in the tensor's group fit at it, or else one at which they do."""
        if peak * scale > NEAR_FP16_MAX:
            return _power_of_two(_SCALED_TOP / peak)
        group_peak = self.group_peaks.get(self._group(x), 0)
        return _power_of_two(1 / group_peak) if peak and group_peak * scale < FP16_MIN else scale

    def _group_scale(self, x: int, offered: float) -> float:
        """The scale of the tensor's group. The first that is offered and fits is taken."""
        group = self._group(x)
        if group not in self.group_scales:
            self.group_scales[group] = self._fitting(x, offered, self.group_peaks.get(group, 0))
        return self.group_scales[group]

    def _at(self, site: Site, x: int, scale: float) -> int:
        """A tensor with the values of `x` times the scale."""
        own = self.scales.get(x, 1.0)
        held = self.copies.get((x, own), x)
        if isclose(own, scale):
            return held
        if (x, scale) not in self.copies:
            if site.stored(x) is not None:
                self.copies[x, scale] = site.constant(site.array(x) * site.dtype(x).numpy.type(scale))
            else:
                self.copies[x, scale] = self._times(site, held, scale / own)
        return self.copies[x, scale]

    def _times(self, site: Site, x: int, factor: float) -> int:
        """A MUL by the factor, or several where fp16 cannot hold it."""
        step = min(max(factor, FP16_MIN), 1 / FP16_MIN)
        product = site.apply("MUL", x, float(step))
        return product if step == factor else self._times(site, product, factor / step)

    def copy(self, node: Node) -> bool:
        """Add the node to the draft, and say whether it had to change."""
        site = Site(self.draft, node)
        powers = self._powers(site)
        if self._keeps_scale(node):
            computed = [x for x in self._floats(node.inputs) if site.stored(x) is None]
            scale = self._group_scale(computed[0], self.scales.get(computed[0], 1.0)) if computed else 1.0
            new, wanted = node, dict.fromkeys(range(len(node.inputs)), scale)
        elif powers:
            new, wanted, scale = self._product(site, powers)
        else:
            new, wanted, scale = node, {}, 1.0
        inputs = tuple(
            self._at(site, x, wanted.get(place, 1.0)) if self._floats([x]) else x for place, x in enumerate(node.inputs)
        )
        is_scaled = not isclose(scale, 1.0)
        self.scales.update((x, scale) for x in self._floats(node.outputs) if is_scaled)
        # The model's outputs keep their values, so a scaled one is written elsewhere first.
        ends = {
            x: self.draft.tensor(site.shape(x)) for x in node.outputs if x in self.scales and x in self.draft.outputs
        }
        if inputs == node.inputs and new is node and not ends:
            self.draft.append(node)
            return False
        self.draft.append(replace(new, inputs=inputs, outputs=tuple(ends.get(x, x) for x in node.outputs)))
        for x, inner in ends.items():
            self.copies[x, scale] = inner
            self._times(site, inner, 1 / scale)
            self.draft.append(replace(self.draft.nodes.pop(), outputs=(x,)))
        return True

    def _powers(self, site: Site) -> dict[int, float]:
        """The powers of the node's float operands, or none if its result's scale does not follow from theirs."""
        node = site.node
        if not self._is_linear(node) or len(self._floats(node.outputs)) != 1:
            return {}
        powers = _POWERS.get(node.op, {})
        if node.op == "POW" and (exponent := site.scalar(node.inputs[1])):
            powers = {0: exponent}
        return {place: power for place, power in powers.items() if site.is_float(node.inputs[place])}

    def _product(self, site: Site, powers: dict[int, float]) -> tuple[Node, dict[int, float], float]:
        """The node to compute with, the scale at which it reads each operand, and the scale of its result."""
        node, result = site.node, site.result
        wanted = {place: self.scales.get(node.inputs[place], 1.0) for place in powers}
        is_square = node.op == "SQUARED_DIFFERENCE" or (len(powers) == 2 and node.inputs[0] == node.inputs[1])
        if node.op == "SQUARED_DIFFERENCE":
            wanted = dict.fromkeys(wanted, self._group_scale(node.inputs[0], wanted[0]))
        terms = 1
        if node.op == "SUM" and self._peak(result) * wanted[0] > NEAR_FP16_MAX:
            # A mean fits wherever its terms do.
            node = replace(node, op="MEAN", version=1)
            terms = site.tensor(site[0]).size // site.tensor(result).size

        def scale() -> float:
            return float(prod(wanted[place] ** power for place, power in powers.items())) / terms

        for place in [place for place in powers if self._can_store_scaled(site, node.inputs[place])][-1:]:
            # A norm's gain keeps the inverse of its input's scale, which the product with that input then cancels.
            offered = scale() if self._is_factor(site, result) else 1.0
            factor = (self._group_scale(result, offered) / scale()) ** (1 / powers[place])
            wanted[place] = self._weight_scale(self.ranges[node.inputs[place]].peak, factor)
        computed = [place for place in powers if site.stored(node.inputs[place]) is None]
        if computed and (fitting := self._fitting(result, scale(), self._peak(result))) != scale():
            largest = max(computed, key=lambda place: self.ranges[node.inputs[place]].peak * wanted[place])
            places = list(powers) if is_square else [largest]
            if power := sum(powers[place] for place in places):
                room = NEAR_FP16_MAX / max(self.ranges[node.inputs[largest]].peak * wanted[largest], FP16_MIN**2)
                factor = min((fitting / scale()) ** (1 / power), max(_power_of_two(room), 1))
                wanted |= {place: wanted[place] * factor for place in places}
        bias = {_BIASES[node.op]: scale()} if node.op in _BIASES else {}
        return node, wanted | bias, scale()

    def _is_factor(self, site: Site, x: int) -> bool:
        """Whether the tensor is multiplied by another that is computed."""
        readers = (self.draft.original.nodes[position] for position in self.draft.readers[x])
        return any(node.op == "MUL" and all(site.stored(each) is None for each in node.inputs) for node in readers)

    def _can_store_scaled(self, site: Site, x: int) -> bool:
        stored = site.stored(x)
        if stored is None or x in self.exempt or site.result in self.exempt or site.tensor(stored).sparsity:
            return False
        return site.tensor(x).nbytes <= _MOST_COPIED_BYTES or (stored == x and len(self.draft.readers[x]) == 1)

    @staticmethod
    def _weight_scale(peak: float, wanted: float) -> float:
        """The scale nearest to the wanted one at which fp16 holds weights of this peak well."""
        if not peak or (isclose(wanted, 1.0) and FP16_MIN <= peak <= FP16_MAX):
            return wanted
        if peak * wanted > NEAR_FP16_MAX:
            return _power_of_two(NEAR_FP16_MAX / peak)
        is_small = peak * wanted < (_LEAST_WEIGHT_PEAK if wanted < 1 else FP16_MIN)
        return 2 * _power_of_two(_LEAST_WEIGHT_PEAK / peak) if is_small else wanted
