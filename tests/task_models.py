"""Small models for each task, and TFLITE_METADATA written by the slots of its schema."""

import flatbuffers
import numpy as np

from litesplit.engine.tflite.builder import GraphBuilder
from tests.files import zipped
from tests.graphs import flexbuffer, packed

AXIS_LABELS, VALUE_LABELS, CALIBRATION, VOCABULARY = 2, 3, 4, 5
Byte = np.uint8
WORDS = b"<PAD> 0\r\n<START> 1\r\n<UNKNOWN> 2\r\ngood 3\r\nit's 4\r\n"


def flatbuffer(root):
    """A dictionary by slot is a table, a list holds tables, and a tuple floats."""
    builder = flatbuffers.Builder()

    def offset(value):
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, tuple | bytes):
            return builder.CreateNumpyVector(np.array([*value], "<f4" if isinstance(value, tuple) else "u1"))
        if isinstance(value, list):
            tables = [offset(each) for each in value]
            builder.StartVector(4, len(tables), 4)
            for table in reversed(tables):
                builder.PrependUOffsetTRelative(table)
            return builder.EndVector()
        scalars = {Byte: builder.PrependUint8Slot, int: builder.PrependInt32Slot, float: builder.PrependFloat32Slot}
        offsets = {slot: offset(each) for slot, each in value.items() if type(each) not in scalars}
        builder.StartObject(max(value, default=0) + 1)
        for slot, each in value.items():
            scalars.get(type(each), builder.PrependUOffsetTRelativeSlot)(slot, offsets.get(slot, each), 0)
        return builder.EndObject()

    builder.Finish(offset(root))
    return bytes(builder.Output())


def unit(kind, options):
    return {0: Byte(kind), 1: options}


def file(name, kind):
    return {0: name, 2: Byte(kind)}


def pixels(mean=0.0, std=255.0):
    return {3: unit(2, {0: Byte(1)}), 4: [unit(1, {0: (mean,), 1: (std,)})]}


def described(graph, inputs, outputs, files=(), units=(), custom=()):
    subgraph = {2: inputs, 3: outputs, 5: list(units), 9: [{0: name, 1: flatbuffer(root)} for name, root in custom]}
    metadata = flatbuffer({0: "Colours", 3: [subgraph], 4: "Zoë", 5: "MIT"})
    content = packed(graph, metadata={"TFLITE_METADATA": memoryview(metadata)})
    return zipped(files, content) if files else content


def answering(*outputs, shape=(1, 8, 8, 3)):
    """A graph that takes a picture, and gives these values whatever it shows."""
    net = GraphBuilder()
    return net.graph(*constants(net, shape, outputs))


def constants(net, shape, values):
    mean = net.op("MEAN", net.input(shape, name="image"), net.constant(range(len(shape)), "int32"), shape=())
    zero = net.op("MUL", mean, net.constant(0))
    return [net.op("ADD", net.constant(each), zero, shape=np.shape(each)) for each in values]


def channel_means(last="SOFTMAX"):
    """A score for each of red, green and blue."""
    net = GraphBuilder()
    means = net.op("MEAN", net.input((1, 4, 4, 3), name="image"), net.constant([1, 2], "int32"), shape=(1, 3))
    return net.graph(net.op(last, means, **{"beta": 1.0} if last == "SOFTMAX" else {}))


def colours():
    labels = {"labels.txt": "red\ngreen\nblue\n"}
    return described(channel_means(), [pixels()], [{6: [file("labels.txt", AXIS_LABELS)]}], labels)


def ssd(scores, order=(0, 1, 2, 3), max_classes_per_detection=1, threshold=0.1):
    """A box in the top left eighth and one in the middle, over half of each side, with the scores of three classes."""
    net = GraphBuilder()
    shifts, scored = constants(net, (1, 8, 8, 3), [np.zeros((1, 2, 4)), [scores]])
    anchors = net.constant([[0.125, 0.25, 0.25, 0.5], [0.5, 0.5, 0.5, 0.5]])
    options = flexbuffer(
        max_detections=3,
        max_classes_per_detection=max_classes_per_detection,
        num_classes=2,
        nms_score_threshold=threshold,
        nms_iou_threshold=0.5,
        **dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 10.0),
    )
    outputs = [net.tensor() for _ in range(4)]
    net.node("TFLite_Detection_PostProcess", [shifts, scored, anchors], outputs, custom_options=options)
    return net.graph(*(outputs[i] for i in order))


def two_boxes(order=(0, 1, 2, 3)):
    """A dog scores 0.9 in the middle, and a cat 0.6 in the top left."""
    roles = [{}, {6: [file("labels.txt", VALUE_LABELS)]}, {}, {}]
    graph = ssd([[0, 0.6, 0], [0, 0, 0.9]], order)
    return described(graph, [pixels()], [roles[i] for i in order], {"labels.txt": "cat\ndog"})


def passing(shape, *others, op="ABS"):
    """A graph that gives its input, plus any others."""
    net = GraphBuilder()
    y = net.input(shape, name="x")
    for name in others:
        y = net.op("ADD", y, net.input((1,), name=name))
    return net.graph(net.op(op, y))


def token_ids(*names, length=8):
    """A graph that gives its inputs side by side."""
    net = GraphBuilder()
    rows = [net.op("CAST", net.input((1, length), "int32", name=name), dtype="float32") for name in names]
    return net.graph(net.op("CONCATENATION", *rows, axis=1, shape=(1, length * len(names))))


def word_lookups(*names, **fields):
    """A model with no metadata that gives its inputs side by side. It looks `ids` up in a table of ten words."""
    net = GraphBuilder()
    rows = []
    for name in names:
        given = net.input((1, 6), "int32", name=name)
        if name == "ids":
            rows.append(net.op("GATHER", net.constant(np.arange(10)[:, None]), given, shape=(1, 6, 1)))
        else:
            row = net.op("RESHAPE", given, net.constant([1, 6, 1], "int32"), shape=(1, 6, 1))
            rows.append(net.op("CAST", row, dtype="float32"))
    return packed(net.graph(net.op("CONCATENATION", *rows, axis=1, shape=(1, 6 * len(names), 1))), **fields)


def regex_embedder():
    tokenizer = unit(6, {0: r"[^\w']+", 1: [file("words.txt", VOCABULARY)]})
    return described(token_ids("ids"), [{4: [tokenizer]}], [{}], {"words.txt": WORDS})


def loudness(rate=None):
    """The mean of 4,000 samples and its negative."""
    net = GraphBuilder()
    mean = net.op("MEAN", net.input((1, 4000)), net.constant([1], "int32"), shape=(1, 1), keep_dims=True)
    graph = net.graph(net.op("MUL", mean, net.constant([[1.0, -1.0]]), shape=(1, 2)))
    sound = {3: unit(4, {0: rate, 1: 1})} if rate else {}
    return described(graph, [sound], [{6: [file("labels.txt", AXIS_LABELS)]}], {"labels.txt": "up\ndown"})
