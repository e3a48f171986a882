"""Photos and videos through bundles, beside MediaPipe: `python -m benchmarks.landmarks --mediapipe PYTHON`."""

import argparse
import json
import os
import shutil
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from benchmarks.commands import Finished, measured
from benchmarks.models import LANDMARKS
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from tools.local_server import LITESPLIT

LOOPS = Path(__file__).with_name("landmark_loops.py")


class Case(NamedTuple):
    name: str
    kind: str
    bundle: Path
    inputs: list[Path]
    reach: float | None


def write_photos(folder: Path, count: int, *sources: str) -> list[Path]:
    """JPEGs of different parts of these photos, at their own sizes."""
    folder.mkdir()
    photos, rng = [Image.open(LANDMARKS / name) for name in sources], np.random.default_rng(0)
    for n in range(count):
        photo = photos[n % len(photos)]
        left, top, right, bottom = rng.integers(0, 30, 4).tolist()
        part = left, top, photo.width - right, photo.height - bottom
        photo.resize(photo.size, Image.Resampling.BILINEAR, part).save(folder / f"{n:05}.jpg", quality=90)
    return sorted(folder.iterdir())


def write_looped(path: Path, seconds: int) -> Path:
    """The video of a hand over and over, for at least so long."""
    with av.open(path, "w") as out:
        stream = None
        start = reached = 0
        while reached < seconds:
            with av.open(LANDMARKS / "hand.mp4") as source:
                video = source.streams.video[0]
                stream = stream or out.add_stream_from_template(video)
                for packet in (packet for packet in source.demux(video) if packet.size):
                    packet.pts += start
                    packet.dts += start
                    packet.stream = stream
                    out.mux(packet)
                start += video.duration
                reached = start * video.time_base
    return path


def cases(folder: Path, photos: int) -> list[Case]:
    with zipfile.ZipFile(LANDMARKS / "gesture.task") as bundle:
        hands = Path(bundle.extract("hand_landmarker.task", folder))
    videos = [Path(shutil.copy(LANDMARKS / "hand.mp4", folder / f"{n}.mp4")) for n in range(8)]
    of_hands = write_photos(folder / "hands", photos, "hand.jpg", "thumb_up.jpg")
    of_faces = write_photos(folder / "faces", photos, "faces.jpg")
    of_poses = write_photos(folder / "poses", photos, "pose.jpg")
    return [
        Case(f"{photos} photos, hands", "hand", hands, of_hands, 1.5),
        Case(f"{photos} photos, faces", "face", LANDMARKS / "face.task", of_faces, 1.5),
        Case(f"{photos} photos, poses", "pose", LANDMARKS / "pose.task", of_poses, None),
        Case("Eight videos of 8 s, hands", "hand", hands, videos, 1.5),
        Case("One video of 8 s, hands", "hand", hands, videos[:1], 1.0),
        Case("One video of a minute, hands", "hand", hands, [write_looped(folder / "minute.mp4", 60)], 1.0),
    ]


def pixels_apart(ours: Finished, theirs: Finished) -> float:
    """The largest distance between two points that should be one. Raises unless both have found as many things."""
    wanted = defaultdict(list)
    for result in map(json.loads, theirs.stdout.splitlines()):
        wanted[result["input"]].append(result["found"])
    largest = 0.0
    for result in map(json.loads, ours.stdout.splitlines()):
        for own, other in zip(result["detections"], wanted[result["input"]].pop(0), strict=True):
            points = np.array([[point["x"], point["y"]] for point in own["keypoints"]])
            largest = max(largest, np.linalg.norm(points - np.array(other)[:, :2], axis=1).max())
    if any(wanted.values()):
        raise SystemExit("MediaPipe has more results.")
    return largest


def speed(folder: Path, options: argparse.Namespace, reaches: Reaches) -> None:
    cores = len(os.sched_getaffinity(0))
    print_table(
        ["From start to exit", "`predict`, s", "Frames/s", "Over one loop", "Over a loop on each core", "Pixels apart"]
    )
    for case in cases(folder, options.photos):
        loops = [(options.mediapipe, "-P", LOOPS, case.kind, case.bundle, 1, count) for count in (1, cores)]
        commands = [(*LITESPLIT, "predict", case.bundle), *loops[: len(case.inputs)]]
        rounds = [[measured(*command, *case.inputs) for command in commands] for _ in range(options.rounds)]
        ours, *theirs = (median(run.seconds for run in runs) for runs in zip(*rounds, strict=True))
        rate = rounds[0][0].stdout.count(b"\n") / ours
        ratios = [f"{each / ours:.2f}x" for each in (theirs[0], theirs[-1])]
        print_row(case.name, f"{ours:.2f}", round(rate), *ratios, f"{pixels_apart(*rounds[0][:2]):.3f}")
        if case.reach:
            reaches.add(case.name, theirs[0] / ours, "at least", case.reach)


def memory(folder: Path, reaches: Reaches) -> None:
    print_table(["Peak memory, MB", "One minute", "Ten minutes"])
    videos = [write_looped(folder / f"{minutes} minutes.mp4", 60 * minutes) for minutes in (1, 10)]
    twins = [Path(shutil.copy(video, video.with_stem(f"{video.stem} again"))) for video in videos]
    runs = {
        "One video": [[video] for video in videos],
        "Two at once": list(map(list, zip(videos, twins, strict=True))),
        "One, drawn": [[video, "--draw", folder / "drawn"] for video in videos],
    }
    for name, arguments in runs.items():
        command = *LITESPLIT, "predict", LANDMARKS / "gesture.task", "-o", folder / "results.jsonl", "--overwrite"
        short, long = (measured(*command, *each).peak_megabytes for each in arguments)
        print_row(name, round(short), round(long))
        reaches.add(f"{name}, memory for ten times the length", long / short, "at most", 1.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mediapipe", metavar="PYTHON", help="the Python of an environment that has MediaPipe")
    parser.add_argument("--photos", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "memory"])
    options, reaches = parser.parse_args(), Reaches()
    if options.only != "memory" and not options.mediapipe:
        parser.error("speed is measured beside MediaPipe: give --mediapipe, or --only memory")
    print_hardware()
    with tempfile.TemporaryDirectory() as folder:
        # First, since a child's peak is at least what this process holds.
        if options.only != "speed":
            memory(Path(folder), reaches)
        if options.only != "memory":
            speed(Path(folder), options, reaches)
    reaches.finish()


if __name__ == "__main__":
    main()
