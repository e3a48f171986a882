"""Small models that several test modules share."""

import struct
from dataclasses import replace

import numpy as np
from flatbuffers import flexbuffers

from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.flatbuffer import Buffer
from litesplit.engine.tflite.graph import ExternalBuffer, Signature, TfliteModel
from litesplit.engine.tflite.writer import write_model


def packed(*graphs, **fields):
    return write_model(TfliteModel(graphs, **fields))


def flexbuffer(**options):
    """Custom options as converters write them, with floats of 32 bits."""
    builder = flexbuffers.Builder()
    with builder.Map():
        for name, value in options.items():
            builder.Key(name)
            builder.Float(value, 4) if isinstance(value, float) else builder.Add(value)
    return bytes(builder.Finish())


def detector(classes_per_box=1, regular=False):
    """Up to three of four boxes on a diagonal, for the two classes' `logits`. Classes come out counted from 1."""
    net = GraphBuilder()
    shifts, logits = net.input((1, 4, 4), name="shifts"), net.input((1, 4, 3), name="logits")
    anchors = net.constant([[centre, centre, 0.125, 0.125] for centre in (0.125, 0.375, 0.625, 0.875)])
    boxes, classes, scores, count = (net.tensor(name=name) for name in ("boxes", "from_zero", "scores", "count"))
    options = flexbuffer(
        max_detections=3,
        max_classes_per_detection=classes_per_box,
        num_classes=2,
        nms_score_threshold=0.5,
        nms_iou_threshold=0.5,
        use_regular_nms=regular,
        **dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 10.0),
    )
    outputs = [boxes, classes, scores, count]
    net.node("TFLite_Detection_PostProcess", [shifts, logits, anchors], outputs, custom_options=options)
    return packed(net.graph(boxes, net.op("ADD", classes, net.constant(1), name="classes"), scores, count))


def noisy_lookup():
    """y = [10, 20, 30][i] + four seeded random numbers"""
    net = GraphBuilder()
    noise = net.op("RANDOM_UNIFORM", net.constant([4], "int32"), shape=(4,), dtype="float32", seed=14, seed2=5)
    shifted = net.op("ADD", net.input((1,), "int32", name="i"), net.op("CAST", noise, dtype="int32"), shape=(4,))
    return packed(
        net.graph(net.op("ADD", net.op("GATHER", net.constant([10, 20, 30]), shifted, shape=(4,)), noise, name="y"))
    )


def scaler(factor=2.0, shape=(1, 2)):
    """y = factor * x"""
    net = GraphBuilder()
    return packed(net.graph(net.op("MUL", net.input(shape, name="x"), net.constant(factor), name="y")))


def echo(dtype, shape=(-1,)):
    net = GraphBuilder()
    x = net.input(shape, dtype, name="x")
    size = net.op("SHAPE", x, shape=[len(shape)], dtype="int32", out_type=2)
    return packed(net.graph(net.op("RESHAPE", x, size, name="y")))


def lookup():
    """y = [10, 20, 30][i]"""
    net = GraphBuilder()
    indices = net.input((1,), "int32", name="i")
    return packed(net.graph(net.op("GATHER", net.constant([10, 20, 30]), indices, shape=(1,), name="y")))


def nonzero():
    net = GraphBuilder()
    return packed(net.graph(net.op("WHERE", net.input((3,), "bool", name="x"), shape=(-1, 1), dtype="int64", name="y")))


def counting_loop(limit=None, step=1):
    """Doubles x while a counter, from 0, is under the limit, which is an input unless it is given."""

    def carried(net):
        return net.input((), "int32"), net.input((), "int32"), net.input((2,))

    condition, body, net = GraphBuilder(), GraphBuilder(), GraphBuilder()
    goes_on = condition.op("LESS", *carried(condition)[:2], dtype="bool")
    counter, end, x = carried(body)
    turn = body.op("ADD", counter, body.constant(step, "int32")), end, body.op("ADD", x, x)
    x = net.input((2,), name="x")
    end = net.input((), "int32", name="limit") if limit is None else net.constant(limit, "int32")
    results = [net.tensor((), "int32"), net.tensor((), "int32"), net.tensor((2,), name="y")]
    net.node("WHILE", [net.constant(0, "int32"), end, x], results, cond_subgraph_index=1, body_subgraph_index=2)
    return packed(net.graph(results[2]), condition.graph(goes_on), body.graph(*turn))


def handle(net, name=b"total"):
    resource = net.tensor((), "resource")
    net.node("VAR_HANDLE", [], [resource], container=b"", shared_name=name)
    return resource


def read(net, resource, **fields):
    return net.op("READ_VARIABLE", resource, shape=(1,), dtype="float32", **fields)


def initializer(start=100):
    net = GraphBuilder()
    net.node("ASSIGN_VARIABLE", [handle(net), net.constant([start])], [])
    return net.graph()


def accumulator(start=100):
    """`add` adds [1, 2, 3][i] to a total that begins at `start`, and gives it. `peek` gives it times x."""
    add, peek = GraphBuilder(), GraphBuilder()
    for net in add, peek:
        net.node("CALL_ONCE", [], [], init_subgraph_index=2)
    resource, i = handle(add), add.input((1,), "int32")
    bumped = add.op("ADD", read(add, resource), add.constant([0.5]))
    # An assignment ahead of the node that can fail shows whether a refused step is undone.
    add.node("ASSIGN_VARIABLE", [resource, bumped], [])
    total = add.op("ADD", read(add, resource), add.op("GATHER", add.constant([0.5, 1.5, 2.5]), i, shape=(1,)))
    add.node("ASSIGN_VARIABLE", [resource, total], [])
    x = peek.input((1,))
    seen = peek.op("MUL", read(peek, handle(peek)), x)
    signatures = Signature("add", 0, {"i": i}, {"total": total}), Signature("peek", 1, {"x": x}, {"total": seen})
    return packed(add.graph(total), peek.graph(seen), initializer(start), signatures=signatures)


def interrupted(cheap_nodes=4):
    """A convolution, a node that phones do not take, then cheap nodes."""
    net = GraphBuilder()
    x, weights = net.input((1, 8, 8, 4), name="x"), net.constant(np.full((4, 3, 3, 4), 0.1))
    x = net.op("L2_NORMALIZATION", net.op("CONV_2D", x, weights, net.constant(np.zeros(4)), stride_h=1, stride_w=1))
    for _ in range(cheap_nodes):
        x = net.op("TANH", x)
    return packed(net.graph(x))


def one_node(op, **options):
    net = GraphBuilder()
    return packed(net.graph(net.op(op, net.input((1, 2), name="x"), name="y", **options)))


def chain(length, ops=("TANH",)):
    net = GraphBuilder()
    x = net.input((1, 4, 4, 4), name="x")
    for position in range(length):
        x = net.op(ops[position % len(ops)], x)
    return packed(net.graph(x))


def weighty(megabytes, seed=0):
    net, weights = GraphBuilder(), np.random.default_rng(seed).random((256 * megabytes, 1024), np.float32)
    x = net.input((1, 1024), name="x")
    return packed(net.graph(net.op("FULLY_CONNECTED", x, net.constant(weights), shape=(1, len(weights)), name="y")))


def overflowing():
    """Node 1 passes what half precision can hold, and node 2 would bring it back."""
    net = GraphBuilder()
    x = net.op("ADD", net.input((1, 2), name="x"), net.constant(300))
    return packed(net.graph(net.op("SQRT", net.op("MUL", x, net.constant(300)), name="y")))


def sharing_one_vector():
    """5,000 nodes, whose inputs are all the same 50,000 entries of the file."""
    net = GraphBuilder()
    x = net.input((1,))
    outputs = [net.op("ADD_N", *[x] * count) for count in [50_000] + [2] * 5000]
    content = bytearray(packed(net.graph(outputs[-1])))
    nodes = next(Buffer(bytes(content)).table(0).tables(2)).tables(3)
    first, *others = (node.position + node.layout[3] for node in nodes)
    vector = first + struct.unpack_from("<I", content, first)[0]
    for pointer in others:
        struct.pack_into("<I", content, pointer, vector - pointer)
    return bytes(content)


def beside(neighbour):
    """The signature `double`, and one called `other` that computes `neighbour`."""
    nets = GraphBuilder(), GraphBuilder()
    x, _ = (net.input((2,)) for net in nets)
    ends = nets[0].op("ADD", x, x), neighbour(nets[1], x)
    signatures = tuple(Signature(key, i, {"x": x}, {"y": ends[i]}) for i, key in enumerate(("double", "other")))
    return packed(*(net.graph(y) for net, y in zip(nets, ends, strict=True)), signatures=signatures)


EXTERNAL_WEIGHTS = b"skip" + np.array([10, 20], np.float32).tobytes()


def with_external_weights(name="data/weights.bin"):
    net = GraphBuilder()
    graph = net.graph(net.op("ADD", net.input((2,)), net.tensor((2,), external_buffer=7), name="y"))
    return packed(graph, external_buffers=(ExternalBuffer(7, 1, 4, 8),), external_buffer_groups=("", name))


def wrong_broadcast(net, x):
    """Adds a constant of higher rank to a [5, 8] tensor, which LiteRT's GPU accelerator gets wrong."""
    return net.op("ADD", x, net.constant(np.arange(8).reshape(1, 1, 8)), shape=(1, 5, 8))


def wrong_at_node_1():
    net = GraphBuilder()
    return packed(net.graph(net.op("ABS", wrong_broadcast(net, net.op("TANH", net.input((5, 8), name="x"))), name="y")))


def past_the_drivers_limit():
    """Its inner tensor has 144 MB, where Mesa's software driver binds at most 128 MiB."""
    net, shape = GraphBuilder(), (1, 1, 9_000_000, 4)
    large = net.op("RESIZE_BILINEAR", net.input((1, 1, 2, 4)), net.constant(shape[1:3], "int32"), shape=shape)
    window = {"filter_height": 1, "filter_width": 2, "stride_h": 1, "stride_w": 4_500_000}
    return packed(net.graph(net.op("MAX_POOL_2D", large, shape=(1, 1, 2, 4), **window)))


def endless():
    """Its loop never ends."""
    return counting_loop(limit=1, step=0)


def merging_rows(rows):
    """A dynamic-range dense layer that flattens [1, rows, 8], as a transformer's do."""
    net = GraphBuilder()
    weights = net.constant(np.arange(32).reshape(4, 8), "int8", quantization=affine(0.01))
    return packed(net.graph(net.op("FULLY_CONNECTED", net.input((1, rows, 8), name="x"), weights, -1, shape=(rows, 4))))


def without_inner_shapes(model):
    """The file as old converters write it, with no shape for any node's result."""

    def stripped(graph):
        written = {index for node in graph.nodes for index in node.outputs}
        bare = (replace(x, shape=(), shape_signature=None) if i in written else x for i, x in enumerate(graph.tensors))
        return replace(graph, tensors=tuple(bare))

    return write_model(replace(model, graphs=tuple(map(stripped, model.graphs))))
