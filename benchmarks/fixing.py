"""Fixing and verifying real models: `python -m benchmarks.fixing [MODEL...]`. It needs a Vulkan driver.

With no arguments it takes the test models that the accelerator splits or gets wrong. An `.npz` of the same name
beside a model is its input.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.models import FOLDER
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from tools.local_server import LITESPLIT

MODERN = ("bert", "bert_int64", "convnext_v2", "dinov2", "qwen3", "swin", "vit", "whisper_encoder")
OTHERS = (
    *("edge_pad3", "blazeface_full_sparse", "edge_addout", "torch_groupnorm", "torch_vit", "torch_resnet_v2"),
    *("torchaudio_conformer", "torch_llama_dyn_int8", "torch_llama_wo_int4", "face_blendshapes_fp16", "dtln_1_f32"),
    *("knift_f32", "mobilenet_v1_025_224_f32", "keras_mobilenet_f32", "keras_mobilenet_int8", "keras_unet_dynamic"),
    *("keras_transformer_dynamic", "edge_rank5"),
)
LARGE_BYTES = 80e6


def command(*arguments: object) -> tuple[dict[str, Any], float, int]:
    """The command's JSON, its seconds, and the peak memory of its largest process."""
    start = time.perf_counter()
    with subprocess.Popen([*LITESPLIT, *map(str, arguments), "--json"], stdout=subprocess.PIPE) as process:
        assert process.stdout
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return json.loads(printed), time.perf_counter() - start, 1024 * usage.ru_maxrss


def known_models() -> Iterator[tuple[Path, list[str]]]:
    cases = {case["name"]: case for case in json.loads((FOLDER / "cases.json").read_text())}
    for name in *(f"modern_{name}" for name in MODERN), *OTHERS:
        shapes = cases[name]["shapes"][0] if name.endswith("dynamic") else {}
        flags = [f"--shape={key}={','.join(map(str, shape))}" for key, shape in shapes.items()]
        yield FOLDER / cases[name]["file"], flags + ["--allow-io-changes"] * name.endswith("int64")


def _error(verification: dict[str, Any]) -> str:
    if verification["error"] is None:
        return "**not finite**" if verification["outputs"] else verification["verdict"]
    tops = [each["top_choice"] for each in verification["outputs"] if each["top_choice"] is not None]
    error = f"{verification['error']:.1e}" if verification["agrees"] else f"**{verification['error']:.2g}**"
    return error + (f", {min(tops):.0%}" if tops and verification["precision"] == "fp16" else "")


def main(paths: Sequence[str]) -> None:
    print_hardware()
    reaches, slowest = Reaches(), 0.0
    print_table(["Model", "On the CPU", "Float32", "fp16", "After: on the CPU", "Float32", "fp16", "Size"])
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "fixed.tflite")
        for path, flags in [(Path(path), []) for path in paths] or known_models():
            given = [path, *filter(Path.exists, [path.with_suffix(".npz")]), "--timeout", 3600]
            before = []
            for precision in "exact", "fp16":
                found, seconds, _ = command("verify", *given, "--precision", precision, *["--no-bisect"] * bool(paths))
                before.append(_error(found))
                slowest = max(slowest, seconds * path.stem.startswith("modern"))
            report, _, _ = command("fix", *given, "-o", output, *flags)
            errors = [*map(_error, report["verifications"]), "", ""]
            size, growth = path.stat().st_size, output.stat().st_size / path.stat().st_size
            left = (f"{report[side]['cpu_nodes']} of {report[side]['nodes']}" for side in ("before", "after"))
            print_row(path.stem, next(left), *before, next(left), *errors[:2], f"{growth:.2f}x")
            if size > LARGE_BYTES:
                _, seconds, memory = command("fix", *given, "-o", output, "--no-verify", *flags)
                nodes = report["after"]["nodes"] / report["before"]["nodes"]
                reaches.add(f"{path.stem}: its nodes over the original's", nodes, "at most", 1.25)
                reaches.add(f"Fix its {size / 1e6:.0f} MB without the accelerator", seconds, "at most", 30, " s")
                reaches.add("Its peak memory over the file's size", memory / size, "at most", 4)
                reaches.add("The fixed file's size", growth, "at most", 1.05)
    if slowest:
        reaches.add("The slowest `verify` of a `modern` model, with bisection", slowest, "at most", 60, " s")
    reaches.finish()


if __name__ == "__main__":
    main(sys.argv[1:])
