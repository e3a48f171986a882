"""Integer weights, kept in their own type."""

from dataclasses import replace

from litesplit.engine.mobile.fix.editing.site import Declined, Site, require
from litesplit.engine.mobile.fix.rewrites.rank import at_rank_4
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites
from litesplit.engine.partition.delegates.rule_table import MAX_RANK
from litesplit.engine.tflite.builder import affine


@rewrites("DEQUANTIZE", cost=Cost.RESHAPES)
def dequantize_at_rank_4(site: Site) -> int:
    """The weights are widened at rank 4, where the GPU lays a constant out as it does other tensors."""
    stored, shape = site.tensor(site[0]), site.shape(site.result)
    if not (stored.is_constant and stored.quantization and len(shape) < MAX_RANK) or stored.sparsity:
        raise Declined
    moved = replace(stored.quantization, axis=stored.quantization.axis + MAX_RANK - len(shape))
    raised = site.draft.add(replace(stored, shape=at_rank_4(shape), shape_signature=None, quantization=moved))
    # `reshape` would store the weights in their old shape again.
    return site.emit("RESHAPE", site.again(raised, shape=at_rank_4(shape)), site.integers(shape), shape=shape)


@rewrites("EMBEDDING_LOOKUP", cost=Cost.NOTHING)
def look_up_quantized_rows(site: Site) -> int:
    """The rows are looked up in the stored table, and only those are widened."""
    stored = site.stored(site[1])
    if stored is None or stored == site[1] or not (scaling := site.tensor(stored).quantization):
        raise Declined
    require(not scaling.zero_point.any() and (scaling.axis == 0 or len(scaling.scale) == 1) and site.rank(stored) == 2)
    require(site.dtype(stored).numpy.kind == "i" and site.dtype(stored).bits <= 8)
    return site.emit("EMBEDDING_LOOKUP", site[0], stored, shape=site.shape(site.result), like=site.result)


@rewrites("EMBEDDING_LOOKUP", cost=Cost.NOTHING, only_if_wrong=True)
def scale_for_each_row(site: Site) -> int:
    """The table's one scale is repeated for each row."""
    table = site.tensor(site[1])
    if not (table.is_constant and table.shape and (shared := table.quantization) and len(shared.scale) == 1):
        raise Declined
    each = affine(shared.scale.repeat(table.shape[0]), shared.zero_point)
    return site.again(site[0], site.draft.add(replace(table, quantization=each)))
