"""What a user of MediaPipe would write: `python landmark_loops.py KIND BUNDLE MOST PROCESSES FILE...`.

It imports nothing of litesplit, since MediaPipe lives in an environment of its own. The kind is hand, face or pose.
"""

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import cv2
import mediapipe as mp


def landmarker(kind: str, bundle: str, most: int, is_video: bool) -> Any:
    vision = mp.tasks.vision
    options: dict[str, Any] = {
        "base_options": mp.tasks.BaseOptions(model_asset_path=bundle),
        "running_mode": vision.RunningMode.VIDEO if is_video else vision.RunningMode.IMAGE,
        f"num_{kind}s": most,
    }
    if kind == "face":
        options |= {"output_face_blendshapes": True, "output_facial_transformation_matrixes": True}
    if kind == "pose":
        options["output_segmentation_masks"] = True
    name = f"{kind.title()}Landmarker"
    return getattr(vision, name).create_from_options(getattr(vision, f"{name}Options")(**options))


def picture(pixels: Any) -> Any:
    return mp.Image(mp.ImageFormat.SRGB, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


def results(kind: str, bundle: str, most: int, paths: list[str]) -> Iterator[tuple[str, Any, Any]]:
    if not paths[0].endswith(".mp4"):
        with landmarker(kind, bundle, most, is_video=False) as task:
            for path in paths:
                yield path, (image := picture(cv2.imread(path))), task.detect(image)
        return
    for path in paths:
        video = cv2.VideoCapture(path)
        with landmarker(kind, bundle, most, is_video=True) as task:
            while (pixels := video.read()[1]) is not None:
                milliseconds = round(video.get(cv2.CAP_PROP_POS_MSEC))
                yield path, (image := picture(pixels)), task.detect_for_video(image, milliseconds)


def main(kind: str, bundle: str, most: str, processes: str, *paths: str) -> None:
    count = min(int(processes), len(paths))
    own = next((share for share in range(1, count) if not os.fork()), 0)
    for path, image, result in results(kind, bundle, int(most), list(paths[own::count])):
        width, height = image.width, image.height
        found = [
            [[round(point.x * width, 3), round(point.y * height, 3), round(point.z * width, 3)] for point in points]
            for points in getattr(result, f"{kind}_landmarks")
        ]
        os.write(1, json.dumps({"input": os.path.basename(path), "found": found}).encode() + b"\n")  # noqa: PTH119
    for _ in range(0 if own else count - 1):
        if os.wait()[1]:
            raise SystemExit("A process has failed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
