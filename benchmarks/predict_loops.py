"""What a user would write in place of `litesplit predict`: `python predict_loops.py mediapipe|litert MODEL FOLDER`.

It imports nothing of litesplit, since MediaPipe lives in an environment of its own.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Detect = Callable[[Path], list[dict[str, Any]]]


def mediapipe_detector(model: str) -> Detect:
    import mediapipe as mp

    detector = mp.tasks.vision.ObjectDetector.create_from_model_path(model)

    def detect(path: Path) -> list[dict[str, Any]]:
        found = detector.detect(mp.Image.create_from_file(str(path))).detections
        boxes = (each.bounding_box for each in found)
        return [
            {"score": each.categories[0].score, "box": [box.origin_x, box.origin_y, box.width, box.height]}
            for each, box in zip(found, boxes, strict=True)
        ]

    return detect


def litert_detector(model: str) -> Detect:
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter
    from PIL import Image

    interpreter = Interpreter(model, num_threads=len(os.sched_getaffinity(0)))
    interpreter.allocate_tensors()
    (given,), outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def detect(path: Path) -> list[dict[str, Any]]:
        image = Image.open(path).convert("RGB")
        fitted = image.resize(tuple(given["shape"][2:0:-1]), Image.Resampling.BILINEAR)
        interpreter.set_tensor(given["index"], np.asarray(fitted)[None])
        interpreter.invoke()
        corners, _, scores, _ = (interpreter.get_tensor(output["index"])[0] for output in outputs)
        boxes = (corners[:, [1, 0, 3, 2]] * (*image.size, *image.size)).astype(int)
        boxes[:, 2:] -= boxes[:, :2]
        return [{"score": score, "box": box} for score, box in zip(scores.tolist(), boxes.tolist(), strict=True)]

    return detect


def main(library: str, model: str, folder: str) -> None:
    detect = {"mediapipe": mediapipe_detector, "litert": litert_detector}[library](model)
    for path in sorted(Path(folder).iterdir()):
        print(json.dumps({"input": path.name, "detections": detect(path)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
