"""What every kernel ends with: its elementwise steps, and the store."""

import triton
import triton.language as tl

from litesplit.engine.runtime.kernels.source.arithmetic import rescale_by, round_half_away, widened
from litesplit.engine.runtime.kernels.source.indexing import load_or, offsets, term
from litesplit.engine.runtime.kernels.source.intrinsics import look_up, saturate


@triton.jit
def load_broadcast(
    tensor: tl.tensor, m: tl.tensor, n: tl.tensor, m_exists: tl.tensor, n_exists: tl.tensor, HOW: tl.constexpr
) -> tl.tensor:
    """Load a broadcast operand, only along the axes over which it varies."""
    BY_POSITION: tl.constexpr = HOW.by_position
    BY_CHANNEL: tl.constexpr = HOW.by_channel
    tensor += HOW.start
    if HOW.padding is not None:
        source = n - HOW.padding.before
        exists = m_exists & (source >= 0) & (source < HOW.padding.count)
        loaded = load_or(tensor + offsets(m, BY_POSITION) + source, exists, HOW.padding.filler)
    elif len(HOW.by_position) == 0:
        loaded = tl.load(tensor + offsets(n, BY_CHANNEL), n_exists, 0)
    elif len(HOW.by_channel) == 0:
        loaded = tl.load(tensor + offsets(m, BY_POSITION), m_exists, 0)
    else:
        places = offsets(m, BY_POSITION) + offsets(n, BY_CHANNEL)
        loaded = tl.load(tensor + places, m_exists & n_exists, 0)
    return widened(loaded)


@triton.jit
def _integer(a: tl.tensor, b: tl.tensor, F: tl.constexpr) -> tl.tensor:
    a, b = a - F.zeros[0], b - F.zeros[1]
    if F.name == "MUL":
        combined = a * b
    else:
        a = rescale_by(a << F.headroom, F.multipliers[0][0], F.multipliers[0][1])
        b = rescale_by(b << F.headroom, F.multipliers[1][0], F.multipliers[1][1])
        combined = a + b if F.name == "ADD" else a - b
    return rescale_by(combined, F.result[0], F.result[1]) + F.zero


@triton.jit
def _real(a: tl.tensor, b: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.name == "ADD":
        y = a + b
    elif F.name == "SUB":
        y = a - b
    elif F.name == "MUL":
        y = a * b
    elif F.name == "DIV":
        y = tl.div_rn(a, b)
    elif F.name == "SQRT":
        y = tl.sqrt_rn(a)
    elif F.name == "PRELU":
        y = tl.where(a >= 0, a, a * b)
    elif F.name == "LEAKY_RELU":
        y = tl.where(a >= 0, a, a * F.slope)
    elif F.name == "HARD_SWISH":
        y = a * tl.minimum(tl.maximum(a + 3, 0.0), 6.0) * (1 / 6)
    elif F.name == "LOGISTIC":
        y = 1 / (1 + tl.exp(-a))
    elif F.name == "SILU":
        y = a / (1 + tl.exp(-a))
    else:
        tl.static_assert(F.name == "")
        y = a
    if F.lowest is not None:
        y = tl.maximum(y, F.lowest, tl.PropagateNan.ALL)
    if F.highest is not None:
        y = tl.minimum(y, F.highest, tl.PropagateNan.ALL)
    return y


@triton.jit
def _apply(a: tl.tensor, b: tl.tensor, place: tl.tensor, operands: tl.tuple, STEP: tl.constexpr) -> tl.tensor:
    """`place` is each element's index in the output. Codes are not yet clamped."""
    F: tl.constexpr = STEP.function
    if F.kind == "lookup":
        entry = (a * 256 + b) & 0xFFFF if F.is_binary else (a - F.first) & 0xFF
        if F.columns > 1:
            entry += term(place, 1, F.columns, 256)
        y = look_up(operands[STEP.table], entry)
    elif F.kind == "integer":
        y = _integer(a, b, F)
    elif F.kind == "quantize":
        centered = tl.div_rn(a, tl.full(a.shape, F.scale, tl.float32))
        y = round_half_away(tl.where(centered == centered, centered, 1048576.0 if F.zero < 0 else -1048576.0)) + F.zero
    elif F.kind == "dequantize":
        y = (a - F.zero).to(tl.float32) * F.scale
    else:
        y = _real(a, b, F)
    if STEP.rounds_to_half:
        y = y.to(tl.float16).to(tl.float32)
    return y


@triton.jit
def _clamped(y: tl.tensor, LIMITS: tl.constexpr) -> tl.tensor:
    if LIMITS[0] is not None:
        y = tl.maximum(y, LIMITS[0])
    if LIMITS[1] is not None:
        y = tl.minimum(y, LIMITS[1])
    return y


@triton.jit
def finish(
    y: tl.tensor,
    output: tl.tensor,
    operands: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    m_exists: tl.tensor,
    n_exists: tl.tensor,
    CHANNELS: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """`y` is int32 or float32, at the positions `m` and the channels `n` of an output that has `CHANNELS`."""
    results = apply_epilogue(y, output.dtype.element_ty, operands, m, n, m_exists, n_exists, CHANNELS, EPILOGUE)
    tl.store(output + m * CHANNELS + n, results, m_exists & n_exists)


@triton.jit
def apply_epilogue(
    y: tl.tensor,
    DTYPE: tl.constexpr,
    operands: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    m_exists: tl.tensor,
    n_exists: tl.tensor,
    CHANNELS: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> tl.tensor:
    LIMITS: tl.constexpr = EPILOGUE.limits[0]
    y = _clamped(y, LIMITS)
    for i in tl.static_range(len(EPILOGUE.steps)):
        y = _step(y, operands, m, n, m_exists, n_exists, CHANNELS, EPILOGUE, i)
    return saturate(y, DTYPE) if EPILOGUE.saturates else y.to(DTYPE)


@triton.jit
def _step(
    y: tl.tensor,
    operands: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    m_exists: tl.tensor,
    n_exists: tl.tensor,
    CHANNELS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    POSITION: tl.constexpr,
) -> tl.tensor:
    STEP: tl.constexpr = EPILOGUE.steps[POSITION]
    OTHER: tl.constexpr = STEP.other
    LIMITS: tl.constexpr = EPILOGUE.limits[POSITION + 1]
    other = y if STEP.other is None else load_broadcast(operands[STEP.operand], m, n, m_exists, n_exists, OTHER)
    if STEP.is_swapped:
        y, other = other, y
    return _clamped(_apply(y, other, m * CHANNELS + n, operands, STEP), LIMITS)
