"""What the Python package costs a program with no GPU: `python -m benchmarks.python_package`."""

import subprocess
import sys
from functools import partial

from ai_edge_litert.interpreter import Interpreter

import litesplit
from benchmarks.models import PUBLIC, benchmark_set
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from litesplit.engine.litert.interpreter import invoke
from litesplit.engine.tensors.measuring import median_seconds, random_sample
from litesplit.engine.tflite.reader import read_model


def import_seconds(statement: str) -> float:
    program = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return sorted(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5))[2]


def main() -> None:
    print_hardware()
    reaches, ratios = Reaches(), []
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
    for statement in "import litesplit", "from litesplit import Interpreter", "from litesplit import load":
        reaches.add(f"`{statement}`", import_seconds(statement), "at most", 0.5, " s")
    reaches.finish()


if __name__ == "__main__":
    main()
