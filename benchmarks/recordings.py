"""The memory that a long recording takes, beyond a short one: `python -m benchmarks.recordings`."""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
import psutil
import soundfile

from benchmarks.commands import measured
from benchmarks.table import Reaches, print_hardware
from litesplit.engine.tflite.builder import GraphBuilder
from tests.graphs import packed
from tools.local_server import LITESPLIT, local_server

MODEL_RATE, HOP, SHORT_SECONDS, GOAL_MEGABYTES = 16000, 0.5, 2, 300


def sound_classifier() -> bytes:
    """A second of sound in and 521 scores out, which are about YAMNet's sizes."""
    net, weights = GraphBuilder(), np.random.default_rng(0).normal(0, 0.1, (521, 160))
    frames = net.op("RESHAPE", net.input((1, MODEL_RATE)), net.constant([100, 160], "int32"), shape=(100, 160))
    each = net.op("FULLY_CONNECTED", frames, net.constant(weights), -1, shape=(100, 521))
    mean = net.op("MEAN", each, net.constant([0], "int32"), shape=(1, 521), keep_dims=True)
    return bytes(packed(net.graph(net.op("SOFTMAX", mean, beta=1.0, name="scores"))))


def write_noise(path: Path, seconds: int, rate: int, channels: int) -> Path:
    rng = np.random.default_rng(0)
    with soundfile.SoundFile(path, "w", rate, channels, "PCM_16") as file:
        for _ in range(seconds):
            file.write(rng.integers(-3000, 3000, (rate, channels), np.int16))
    return path


def windows(seconds: int) -> int:
    return round((seconds - 1) / HOP) + 1


def command_peaks(model: Path, seconds: int) -> dict[str, float]:
    sound, out = write_noise(model.with_name("stereo.wav"), seconds, 44100, 2), model.with_name(f"out-{seconds}")
    arguments = model, sound, "--sample-rate", MODEL_RATE, "--hop", HOP
    predict, run = measured(*LITESPLIT, "predict", *arguments), measured(*LITESPLIT, "run", *arguments, "-o", out)
    assert predict.stdout.count(b'"classes"') == len(np.load(out / "stereo.wav.npz")["scores"]) == windows(seconds)
    return {"predict": predict.peak_megabytes, "run": run.peak_megabytes}


def server_growth(model: Path, seconds: int) -> float:
    """The sum of its processes' peaks during one request, less what they held before it."""
    with local_server("--load", model, "--timeout", 600) as server:

        def send(seconds: int) -> None:
            with write_noise(model.with_name("mono.wav"), seconds, MODEL_RATE, 1).open("rb") as file:
                fields = {"sample_rate": MODEL_RATE, "hop": HOP}
                reply = server.http.post(f"/models/{model.stem}/predict", data=fields, files={"file": file})
            assert reply.content.count(b'"classes"') == windows(seconds), reply.text[:500]

        def peaks() -> float:
            found = (re.findall(r"VmHWM:\s*(\d+)", (folder / "status").read_text()) for folder in folders)
            return sum(int(kilobytes) for (kilobytes,) in found) * 1024 / 1e6

        send(SHORT_SECONDS)
        parent = psutil.Process(server.process.pid)
        folders = [Path(f"/proc/{process.pid}") for process in (parent, *parent.children())]
        for folder in folders:
            # This sets a process's peak back to what it holds now.
            (folder / "clear_refs").write_text("5")
        idle = peaks()
        send(seconds)
        return peaks() - idle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    minutes, reaches = parser.parse_args().minutes, Reaches()
    print_hardware()
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, "sounds.tflite")).write_bytes(sound_classifier())
        short, long = (command_peaks(model, seconds) for seconds in (SHORT_SECONDS, 60 * minutes))
        growth = {f"`{name}`, stereo at 44.1 kHz": long[name] - short[name] for name in long}
        growth["`POST /models/{id}/predict`, mono at 16 kHz"] = server_growth(model, 60 * minutes)
    for name, megabytes in growth.items():
        reaches.add(f"{minutes} minutes through {name}", megabytes, "at most", GOAL_MEGABYTES, " MB")
    reaches.finish()


if __name__ == "__main__":
    main()
