"""Computing ahead of time what does not depend on the inputs."""

from dataclasses import replace

import numpy as np

from litesplit.engine.mobile.fix.editing.site import Declined, Site, require
from litesplit.engine.mobile.fix.editing.versions import lowest_version
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT, Tensor

_BROADCASTING = ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM")
# A result is computed whole before it is compacted, so this bounds memory.
_MAX_FOLDED_BYTES = 256 << 20
# Weights that are smaller than this may be stored as float32.
_MAX_WIDENED_BYTES = 4096


@rewrites("SHAPE", "RANK", "ZEROS_LIKE", cost=Cost.NOTHING)
def fold_shape(site: Site) -> int:
    """The shape is known, so what follows from it alone is a constant."""
    require(not site.tensor(site.result).quantization)
    shape = site.shape(site[0])
    value = {"SHAPE": shape, "RANK": len(shape)}.get(site.node.op)
    return site.constant(np.zeros(shape) if value is None else value, site.dtype(site.result))


@rewrites("DENSIFY", cost=Cost.NOTHING)
def densify_weights(site: Site) -> list[int]:
    """Sparse weights are stored dense, in their own type."""
    return [site.draft.add(tensor) for tensor in _results(site)]


@rewrites(cost=Cost.NOTHING)
def fold_constants(site: Site) -> list[int]:
    """The node computes from constants alone, so its result is stored."""
    require(site.node.op != "DENSIFY")
    results = zip(site.node.outputs, _results(site), strict=True)
    return [_stored_small(site, site.node.inputs, _compacted(site, output, tensor)) for output, tensor in results]


@rewrites(cost=Cost.NOTHING)
def fold_operands(site: Site) -> int:
    """An operand that is computed from constants alone is stored."""
    computed = (x for x in site.node.present_inputs if site.stored(x) is None and x in site.draft.writers)
    folded = {x: _stored_small(site, site.draft.writers[x].inputs, c) for x in computed if (c := site.as_constant(x))}
    require(folded)
    return site.again(*(folded.get(x, x) for x in site.node.inputs))


@rewrites("SELECT", "SELECT_V2", "PACK", cost=Cost.NOTHING, only_if_wrong=True)
def widen_float16_operands(site: Site) -> int:
    """A float16 constant is stored as float32, which the node's shader can read."""
    halves = [x for x in site.node.present_inputs if (s := site.stored(x)) != x and s is not None]
    widened = {x: site.constant(site.array(x)) for x in halves if site.is_float(x)}
    require(widened)
    return site.again(*(widened.get(x, x) for x in site.node.inputs))


def _results(site: Site) -> list[Tensor]:
    require(sum(site.tensor(x).nbytes for x in site.node.outputs) <= _MAX_FOLDED_BYTES)
    if not (results := site.evaluate(site.node)):
        raise Declined
    return list(results)


def _compacted(site: Site, output: int, constant: Tensor) -> Tensor:
    """The constant without the repeats that its readers would broadcast anyway, such as those of a mask."""
    readers = [site.draft.rewired(site.draft.original.nodes[position]) for position in site.draft.readers[output]]
    others = [x for reader in readers for x in reader.inputs if x != output]
    can_broadcast = all(node.op in _BROADCASTING and len(set(node.inputs)) == 2 for node in readers)
    if not can_broadcast or not constant.size or not site.draft.unsettled.isdisjoint(others):
        return constant
    values = decode(constant)
    for axis in range(-values.ndim, 0):
        is_supplied = all(site.rank(x) >= -axis and site.shape(x)[axis] == values.shape[axis] for x in others)
        if is_supplied and (values == (first := values.take([0], axis))).all():
            values = first
    return site.tensor(site.constant(values, constant.dtype, quantization=constant.quantization))


def _stored_small(site: Site, inputs: tuple[int, ...], constant: Tensor) -> int:
    """The constant as a tensor. If it comes from float16 or integer weights, it is stored in their type."""
    narrow = [site.tensor(s) for x in inputs if x != ABSENT and (s := site.stored(x)) is not None]
    narrow = [tensor for tensor in narrow if tensor.dtype is DType.FLOAT16 or tensor.quantization or tensor.blocks]
    if not narrow or constant.dtype is not DType.FLOAT32 or constant.nbytes <= _MAX_WIDENED_BYTES:
        return site.draft.add(constant)
    weights, real = narrow[0], decode(constant)
    require(site.node.op != "DEQUANTIZE")
    if affine := weights.quantization:
        require(len(affine.scale) == 1)
        values = np.rint(real / affine.scale[0]) + affine.zero_point[0]
        require(np.allclose((values - affine.zero_point[0]) * affine.scale[0], real, rtol=1e-6, atol=0))
    else:
        values = real.astype(np.float16)
        require(weights.dtype is DType.FLOAT16 and np.array_equal(values, real))
    stored = site.constant(values, weights.dtype, quantization=weights.quantization)
    return site.emit("DEQUANTIZE", stored, shape=real.shape, like=DType.FLOAT32)


@rewrites(cost=Cost.NOTHING)
def lower_version(site: Site) -> list[int]:
    """The file gives all nodes of an operator the highest version that one needs, and this one needs less."""
    version = lowest_version(site.node, site.draft.tensors)
    require(version and version < site.node.version and len(site.node.outputs) == 1)
    output = site.draft.add(site.tensor(site.result))
    site.draft.append(replace(site.node, outputs=(output,), version=version or 1))
    return [output]
