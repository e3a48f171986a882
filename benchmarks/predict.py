"""A folder of photos through a detector: `python -m benchmarks.predict [--mediapipe PYTHON]`."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.commands import Finished, measured
from benchmarks.models import FOLDER, public
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from tools.local_server import LITESPLIT

LOOPS = Path(__file__).with_name("predict_loops.py")
OURS, AGAIN = "`predict`", "`predict`, with its plans timed before"
MEDIAPIPE, LITERT = "A loop around MediaPipe", "A loop around LiteRT and Pillow"
PHOTO_SIZE = 768, 1024


def write_photos(folder: Path, count: int) -> Path:
    """JPEGs of different parts of one photo."""
    folder.mkdir()
    photo, rng = Image.open(FOLDER / "inputs" / "grace_hopper.bmp"), np.random.default_rng(0)
    for n in range(count):
        left, top, right, bottom = rng.integers(0, 60, 4).tolist()
        part = left, top, photo.width - right, photo.height - bottom
        photo.resize(PHOTO_SIZE, Image.Resampling.BILINEAR, part).save(folder / f"{n:05}.jpg", quality=90)
    return folder


def overlap(one: list[int], other: list[int]) -> float:
    width, height = (
        max(min(one[i] + one[i + 2], other[i] + other[i + 2]) - max(one[i], other[i]), 0) for i in range(2)
    )
    return width * height / (one[2] * one[3] + other[2] * other[3] - width * height)


def agreement(ours: Finished, theirs: Finished) -> float:
    """The share of photos whose best box is among ours too. Each library decodes and resizes in its own way."""

    def is_found(own: dict[str, Any], other: dict[str, Any]) -> bool:
        best = other["detections"][0]
        alike = (each for each in own["detections"] if abs(each["score"] - best["score"]) < 0.15)
        return any(overlap(each["box"], best["box"]) > 0.8 for each in alike)

    results = (map(json.loads, run.stdout.splitlines()) for run in (ours, theirs))
    return float(np.mean([is_found(*pair) for pair in zip(*results, strict=True)]))


def speed(model: Path, photos: Path, options: argparse.Namespace, reaches: Reaches) -> None:
    commands: dict[str, tuple[object, ...]] = {
        OURS: (*LITESPLIT, "predict", model, photos),
        AGAIN: (*LITESPLIT, "predict", model, photos),
        "`predict --target torch`": (*LITESPLIT, "predict", model, photos, "--target", "torch"),
        LITERT: (sys.executable, "-P", LOOPS, "litert", model, photos),
    }
    if options.mediapipe:
        commands[MEDIAPIPE] = options.mediapipe, "-P", LOOPS, "mediapipe", model, photos
    rounds = []
    for _ in range(options.rounds):
        rounds.append({name: measured(*command) for name, command in commands.items()})
        # So that the next round's first command meets the model for the first time too.
        shutil.rmtree(os.environ["LITESPLIT_CACHE"])
    baseline = MEDIAPIPE if options.mediapipe else LITERT
    seconds = {name: median(each[name].seconds for each in rounds) for name in commands}
    print_table([f"{options.photos} photos, from start to exit", "Seconds", "CPU seconds", "Speed", "Best box agrees"])
    for name, run in rounds[0].items():
        if (agrees := agreement(rounds[0][OURS], run)) < 0.9:
            raise SystemExit(f"{name} agrees with {OURS} on only {agrees:.0%} of the photos.")
        cpu_seconds, ratio = median(each[name].cpu_seconds for each in rounds), seconds[baseline] / seconds[name]
        print_row(name, f"{seconds[name]:.1f}", f"{cpu_seconds:.1f}", f"{ratio:.2f}x", f"{agrees:.0%}")
    bound = 1.5 if options.mediapipe else 1.2
    reaches.add(f"Speed over that of a{baseline[1:]}", seconds[baseline] / seconds[OURS], "at least", bound)


def memory(model: Path, photos: Path, options: argparse.Namespace, reaches: Reaches) -> None:
    (more := photos.with_name("more")).mkdir()
    for n in range(10):
        # A symbolic link would count as a second way to the same file.
        shutil.copytree(photos, more / str(n), copy_function=os.link)
    # Timing the plans takes memory of its own, which only the first of the two would need.
    measured(*LITESPLIT, "predict", model, next(photos.iterdir()))
    few, many = (
        measured(*LITESPLIT, "predict", model, folder, "-o", folder.with_suffix(".jsonl")) for folder in (photos, more)
    )
    assert more.with_suffix(".jsonl").read_bytes().count(b'"detections"') == 10 * options.photos
    rows = (options.photos, round(few.peak_megabytes)), (10 * options.photos, round(many.peak_megabytes))
    print_table(["Photos", "Peak memory, MB"], rows)
    reaches.add("Memory for ten times the photos", many.peak_megabytes / few.peak_megabytes, "at most", 1.1)


def main() -> None:
    parts = {"speed": speed, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mediapipe", metavar="PYTHON", help="the Python of an environment that has MediaPipe")
    parser.add_argument("--photos", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts)
    options, reaches = parser.parse_args(), Reaches()
    print_hardware()
    if model := public("ssd_mobilenet_v1_uint8"):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LITESPLIT_CACHE"] = str(Path(folder, "cache"))
            photos = write_photos(Path(folder, "photos"), options.photos)
            for name in [options.only] if options.only else parts:
                parts[name](model, photos, options, reaches)
    reaches.finish()


if __name__ == "__main__":
    main()
