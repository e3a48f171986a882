"""Small bundles whose results can be worked out by hand, and MediaPipe's own, which live outside the repository."""

import json

import numpy as np
import pytest

from benchmarks.models import LANDMARKS
from litesplit.engine.tflite.builder import GraphBuilder
from tests.files import zipped
from tests.graphs import packed
from tests.task_models import AXIS_LABELS, answering, described, file, pixels

needs_bundles = pytest.mark.skipif(not (LANDMARKS / "cases.json").exists(), reason=f"no bundles in {LANDMARKS}")
SIDE = 16
# In fractions of the crop: the wrist at the bottom, and the other points in five columns above it.
HAND = np.array([(0.5, 0.8, 0), *((0.3 + 0.1 * x, 0.6 - 0.1 * y, 0.01 * y) for x in range(5) for y in range(4))])
# In fractions of the detector's input: a palm about the first anchor, and a smaller one about the last on that grid.
PALMS = {0: ((0.25, 0.25), 0.2, 4.0), 6: ((0.75, 0.75), 0.1, 2.0)}


def recorded_cases():
    return json.loads((LANDMARKS / "cases.json").read_text()) if (LANDMARKS / "cases.json").exists() else []


def palm_detector(scaling=True):
    """Each palm's middle finger points straight up."""
    boxes, logits = np.zeros((1, 14, 18)), np.full((1, 14, 1), -9.0)
    for anchor, (_, size, logit) in PALMS.items():
        boxes[0, anchor, 2:4] = SIDE * size
        boxes[0, anchor, 9] = -1
        logits[0, anchor] = logit
    return described(answering(boxes, logits, shape=(1, SIDE, SIDE, 3)), [pixels() if scaling else {}], [{}, {}])


def hand_landmarks():
    """A hand is as surely there as the crop is green, and as surely a right one as it is red."""
    net = GraphBuilder()
    means = net.op("MEAN", net.input((1, SIDE, SIDE, 3)), net.constant([1, 2], "int32"), shape=(1, 3))

    def linear(weights, bias):
        return net.op("FULLY_CONNECTED", means, net.constant(weights), net.constant(bias), shape=(1, len(bias)))

    still = np.zeros((63, 3))
    outputs = linear(still, SIDE * HAND.ravel()), linear([[0, 1, 0]], [0]), linear([[1, 0, 0]], [0])
    return described(net.graph(*outputs, linear(still, HAND.ravel() / 10)), [pixels()], [{}] * 4)


def gesture_embedder():
    """The embedding is the hand's rightness."""
    net = GraphBuilder()
    hand, rightness, world = net.input((1, 21, 3)), net.input((1, 1)), net.input((1, 21, 3))
    total = net.op("SUM", net.op("ADD", hand, world), net.constant([0, 1, 2], "int32"), shape=())
    return packed(net.graph(net.op("ADD", rightness, net.op("MUL", total, net.constant(0)))))


def gesture_classifier(label, weight, bias):
    net = GraphBuilder()
    weights, biases = net.constant([[0], [weight]]), net.constant([0, bias])
    logits = net.op("FULLY_CONNECTED", net.input((1, 1)), weights, biases, shape=(1, 2))
    graph = net.graph(net.op("SOFTMAX", logits, beta=1.0))
    return described(graph, [{}], [{6: [file("labels.txt", AXIS_LABELS)]}], {"labels.txt": f"None\n{label}\n"})


def hands(**further):
    members = {"hand_detector.tflite": palm_detector(), "hand_landmarks_detector.tflite": hand_landmarks()}
    return zipped(members | further)


def gestures():
    """The canned classifier always sees a wave, and the custom one a salute in a right hand."""
    recognizer = {
        "gesture_embedder.tflite": gesture_embedder(),
        "canned_gesture_classifier.tflite": gesture_classifier("Wave", 0, 2),
        "custom_gesture_classifier.tflite": gesture_classifier("=Salute", 10, -5),
    }
    return zipped({"hand_landmarker.task": hands(), "hand_gesture_recognizer.task": zipped(recognizer)})


def first_hand(side, palm=0):
    """The landmarks in a square picture, by MediaPipe's rule for the region around a palm."""
    centre, size, _ = PALMS[palm]
    angle = 90 - np.pi / 2
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    places = centre + (np.array([0, -size / 2]) + (HAND[:, :2] - 0.5) * 2.6 * size) @ turn
    return side * np.column_stack([places, HAND[:, 2] / 0.4 * 2.6 * size])
