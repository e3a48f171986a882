from tests.engine.cases.layers import HYBRID
from tests.engine.harness import case, f32, i8, i16, i32, u8

BATCH, STEPS, FEATURES, CELLS = 2, 3, 5, 8
RELU, TANH = 1, 4
VARIANTS = [
    {},
    {"coupled": True},
    {"peepholes": True},
    {"projected": True},
    {"normed": True, "peepholes": True, "projected": True},
]


def gates(part, coupled):
    return [None if coupled else part, part, part, part]


def lstm_weights(matrix, vector, bias, coupled=False, peepholes=False, projected=False):
    outputs = CELLS
    return [
        *gates(matrix(CELLS, FEATURES), coupled),
        *gates(matrix(CELLS, outputs), coupled),
        *(gates(vector, coupled)[:3] if peepholes else [None] * 3),
        *gates(bias(CELLS), coupled),
        *([matrix(outputs, CELLS), bias(outputs)] if projected else [None] * 2),
    ]


def real(*shape):
    return f32(*shape).between(-0.6, 0.6).const


def coded(*shape):
    return i8(*shape).between(-127, 127).q(0.0043).const


def float_lstm(op, x, matrix=real, normed=False, coupled=False, peepholes=False, projected=False, **options):
    weights = lstm_weights(matrix, matrix(CELLS), real, coupled, peepholes, projected)
    norms = gates(real(CELLS), coupled) if normed else []
    options.setdefault("fused_activation_function", TANH)
    return case(op, x, *weights, f32(BATCH, CELLS).state, f32(BATCH, CELLS).state, *norms, **options)


def integer_lstm(op, shape, normed=False, coupled=False, peepholes=False, projected=False, cell=2**-11, **options):
    def bias(count):
        return i32(count).between(-3000, 3000).q(0.0001).const

    weights = lstm_weights(coded, i16(CELLS).q(0.00002).const, bias, coupled, peepholes, projected)
    output = i8(BATCH, CELLS).q(0.0071, 5)
    hidden = i8(0).q(0.0063, -4) if projected else i8(0).q(0.0071, 5)
    norms = gates(i16(CELLS).q(0.00003).const, coupled) if normed else [None] * 4
    return case(
        op,
        *(i8(*shape).q(0.02, -7), *weights, output.state, i16(BATCH, CELLS).q(cell).state, *norms),
        out=output,
        intermediates=[*[i16(0).q(0.0007)] * 4, hidden],
        fused_activation_function=TANH,
        **options,
    )


def rnn_weights(matrix=real):
    return [matrix(CELLS, FEATURES), matrix(CELLS, CELLS), real(CELLS), f32(BATCH, CELLS).state]


def sequence(time_major):
    return f32(STEPS, BATCH, FEATURES) if time_major else f32(BATCH, STEPS, FEATURES)


def auxiliary(kind, time_major, count):
    weights = real(CELLS, FEATURES) if kind == "weighted" else None
    return [sequence(time_major) if kind else None, *[weights] * count]


# No row merges batch-major outputs, for which LiteRT's LSTM reads its state at the wrong place.
BOTH_WAYS = [(True, True, None), (False, False, "weighted"), (True, False, "backward")]
SEQUENCE_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"

CASES = [
    *(float_lstm("LSTM", f32(BATCH, FEATURES), **variant) for variant in VARIANTS),
    *(float_lstm(SEQUENCE_LSTM, sequence(False), **variant) for variant in VARIANTS),
    float_lstm(SEQUENCE_LSTM, sequence(True), time_major=True, projected=True, cell_clip=0.3, proj_clip=0.2),
    float_lstm(SEQUENCE_LSTM, sequence(False), fused_activation_function=RELU),
    float_lstm(SEQUENCE_LSTM, sequence(False), coded, peepholes=True, tolerance=HYBRID / 4),
    case(
        SEQUENCE_LSTM,
        *(
            sequence(False),
            *[real(CELLS, FEATURES)] * 4,
            *[real(CELLS)] * 4,
            *[None] * 3,
            *[real(CELLS)] * 4,
            None,
            None,
        ),
        *[f32(BATCH, CELLS).state] * 2,
        fused_activation_function=TANH,
        diagonal_recurrent_tensors=True,
    ),
    case(
        "LSTM",
        *(f32(BATCH, FEATURES), f32(BATCH, CELLS).state, real(4 * CELLS, FEATURES + CELLS), real(4 * CELLS)),
        f32(BATCH, CELLS).state,
        out=4,
        kernel_type=1,
        fused_activation_function=TANH,
    ),
    *(
        case(
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            *(sequence(time_major), *lstm_weights(real, real(CELLS), real, peepholes=True) * 2),
            *[f32(BATCH, CELLS).state] * 4,
            *auxiliary(kind, time_major, 8),
            out=2 - merged,
            time_major=time_major,
            merge_outputs=merged,
            fused_activation_function=TANH,
        )
        for time_major, merged, kind in BOTH_WAYS
    ),
    *(case("RNN", f32(BATCH, FEATURES), *rnn_weights(), fused_activation_function=fused) for fused in range(6)),
    case("RNN", f32(BATCH, FEATURES), *rnn_weights(coded), fused_activation_function=TANH, tolerance=HYBRID / 4),
    *(
        case(
            "UNIDIRECTIONAL_SEQUENCE_RNN",
            sequence(major),
            *rnn_weights(),
            time_major=major,
            fused_activation_function=TANH,
        )
        for major in (False, True)
    ),
    *(
        case(
            "BIDIRECTIONAL_SEQUENCE_RNN",
            *(sequence(time_major), *rnn_weights() * 2, *auxiliary(kind, time_major, 2)),
            out=2 - merged,
            time_major=time_major,
            merge_outputs=merged,
            fused_activation_function=TANH,
        )
        for time_major, merged, kind in BOTH_WAYS
    ),
    *(
        case(
            "SVDF",
            f32(BATCH, 5),
            matrix(6, 5),
            matrix(6, 3),
            real(6 // rank),
            f32(BATCH, 18).state,
            rank=rank,
            **options,
        )
        for matrix, rank, options in (
            (real, 1, {"fused_activation_function": RELU}),
            (real, 2, {}),
            (coded, 2, {"tolerance": HYBRID}),
        )
    ),
    case(
        "SVDF",
        *(i8(BATCH, 5).q(0.02, 3), coded(6, 5), i16(6, 3).between(-500, 500).q(0.001).const, i32(3).q(1e-6).const),
        i16(BATCH, 18).q(0.0002).state,
        out=i8().q(0.02, -5),
        rank=2,
        fused_activation_function=RELU,
    ),
    *(integer_lstm(SEQUENCE_LSTM, (BATCH, STEPS, FEATURES), **variant) for variant in VARIANTS),
    *(integer_lstm("LSTM", (BATCH, FEATURES), **variant) for variant in VARIANTS),
    *(
        integer_lstm(SEQUENCE_LSTM, (steps, BATCH, FEATURES), cell=2.0**-bits, time_major=True, prolongs=steps > 1)
        for bits in range(9, 16)
        for steps in (1, 40)
    ),
    integer_lstm(SEQUENCE_LSTM, (BATCH, STEPS, FEATURES), projected=True, cell_clip=0.4, proj_clip=0.3),
    case(
        "LSTM",
        *(u8(BATCH, FEATURES).q(2**-7, 128), u8(BATCH, CELLS).q(2**-7, 128).state),
        *(u8(4 * CELLS, FEATURES + CELLS).q(0.01, 120).const, i32(4 * CELLS).between(-999, 999).q(0.01 / 128).const),
        i16(BATCH, CELLS).q(2**-11).state,
        out=[u8().q(2**-7, 128), i16().q(2**-11), u8().q(2**-7, 128), i16().q(2**-12)],
        kernel_type=1,
        fused_activation_function=TANH,
    ),
]
