"""What the Python package costs a program with no GPU: `python -m benchmarks.python_package`."""

import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial

from ai_edge_litert.interpreter import Interpreter

import litesplit
from benchmarks.models import FOLDER, PUBLIC, benchmark_set
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from litesplit.engine.litert.interpreter import LITERT_ERRORS, invoke, resize
from litesplit.engine.tensors.measuring import median_seconds, random_sample
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Signature
from litesplit.engine.tflite.reader import read_model
from litesplit.system.threads import default_threads

SHORTEST_SECONDS = 1e-3


def import_seconds(statement: str) -> float:
    program = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return sorted(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5))[2]


def litert_run(path: str, signature: Signature, sample: Mapping[str, Array]) -> Callable[[], object]:
    """The quickest way to run the sample on LiteRT's own interpreter, with the threads that `load` takes."""
    interpreter = Interpreter(path, num_threads=default_threads())
    if signature.subgraph:
        return partial(interpreter.get_signature_runner(signature.key), **sample)
    inputs, arrays = list(signature.inputs.values()), list(sample.values())
    resize(interpreter, inputs, arrays)
    return partial(invoke, interpreter, inputs, arrays, list(signature.outputs.values()))


def default_settings(reaches: Reaches) -> None:
    ratios, refused = [], []
    print_table([f"Models over 1 ms, on {default_threads()} threads", "LiteRT, ms", "`load(path).run`", "Ran on"])
    for path in sorted(FOLDER.glob("*/*.tflite")):
        for signature in (file := read_model(path.read_bytes())).entry_points:
            name = path.stem if len(file.entry_points) == 1 else f"{path.stem}, {signature.key}"
            sample = random_sample(file, signature)
            try:
                (baseline := litert_run(str(path), signature, sample))()
            except LITERT_ERRORS:
                refused.append(name)
                continue
            if median_seconds([baseline], 0.03)[0] < SHORTEST_SECONDS / 2:
                continue
            model = litesplit.load(path)
            (run := partial(model.run, sample, signature.key))()
            # In long turns, since the threads of one go on spinning into the other's.
            theirs, ours = median_seconds([baseline, run], 1, rounds=10)
            if theirs > SHORTEST_SECONDS:
                backends = " and ".join(sorted({part.backend for part in model.last_run}))
                print_row(name, f"{1000 * theirs:.2f}", f"{ours / theirs:.2f}x", backends)
                ratios.append(ours / theirs)
    if refused:
        print(f"\nLeft out, as LiteRT fails on them or on a random input: {'; '.join(refused)}.")
    reaches.add("`load(path).run`'s time over LiteRT's, the worst model", max(ratios, default=None), "at most", 1.1)


def one_thread(reaches: Reaches) -> None:
    ratios = []
    print_table(["Model", "LiteRT, ms", "`Interpreter`", "`load`, target `auto`"])
    for name, content in benchmark_set(PUBLIC):
        (signature,) = (model := read_model(content)).entry_points
        sample, runs = random_sample(model, signature), []
        for interpreter in (
            Interpreter(model_content=content),
            litesplit.Interpreter(model_content=content, device="cpu"),
        ):
            interpreter.allocate_tensors()
            tensors = list(signature.inputs.values()), list(sample.values()), list(signature.outputs.values())
            runs.append(partial(invoke, interpreter, *tensors))
        runs.append(partial(litesplit.load(content, "auto", device="cpu", threads=1, strict=True).run, sample))
        for run in runs:
            run()
        theirs, ours, loaded = median_seconds(runs, 1e-3, rounds=200)
        print_row(name, f"{1000 * theirs:.2f}", f"{ours / theirs:.2f}x", f"{loaded / theirs:.2f}x")
        ratios.append(ours / theirs)
    if ratios:
        reaches.add("`Interpreter`'s time over LiteRT's, the worst model", max(ratios), "at most", 1.1)


def main() -> None:
    print_hardware()
    reaches = Reaches()
    one_thread(reaches)
    default_settings(reaches)
    for statement in "import litesplit", "from litesplit import Interpreter", "from litesplit import load":
        reaches.add(f"`{statement}`", import_seconds(statement), "at most", 0.5, " s")
    reaches.finish()


if __name__ == "__main__":
    main()
