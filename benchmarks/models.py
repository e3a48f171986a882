"""The benchmark set. Public models come from the folder that LITESPLIT_TEST_MODELS names, if there is one."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

FOLDER = Path(os.environ.get("LITESPLIT_TEST_MODELS", Path(__file__).parents[2] / "shared" / "models"))
# MediaPipe's bundles, with pictures, a video, and its own results on them.
LANDMARKS = FOLDER.parent / "landmarks"
PUBLIC = {
    "BlazeFace": "blazeface_short_fp16",
    "Hand landmark": "hand_landmark_lite_fp16",
    "MobileNetV1 float": "mobilenet_v1_025_224_f32",
    "MobileNetV1 uint8": "mobilenet_v1_025_128_uint8",
    "MoveNet": "movenet_lightning_int8",
}
# Those that our own kernels are measured on.
MOBILE = PUBLIC | {"SSD": "ssd_mobilenet_v1_uint8"}


def public(stem: str) -> Path | None:
    path = FOLDER / "public" / f"{stem}.tflite"
    if not path.exists():
        print(f"Left out: {stem}, which is not in {FOLDER}. Set LITESPLIT_TEST_MODELS.")
    return path if path.exists() else None


def benchmark_set(only: Collection[str] | None = None) -> Iterator[tuple[str, bytes]]:
    from benchmarks.networks import NETWORKS, exported, seeded

    for name in only or [*PUBLIC, *NETWORKS]:
        if name in NETWORKS:
            yield name, exported(seeded(name))
        elif path := public(MOBILE[name]):
            yield name, path.read_bytes()
