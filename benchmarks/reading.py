"""Reading and partitioning: `python -m benchmarks.reading [LARGE_MODEL]`."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

from benchmarks.models import PUBLIC, public
from benchmarks.networks import exported, seeded
from benchmarks.table import Reaches, print_hardware
from litesplit.engine.options import TargetOptions
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.tensors.measuring import median_seconds
from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.reader import read_model
from tests.graphs import chain, packed, sharing_one_vector
from tests.service.client import own_server
from tools.local_server import LITESPLIT

TARGETS = "torch", "litert-gpu"


def large_model(reaches: Reaches, path: Path) -> None:
    def split(target: str) -> None:
        plan_for(read_model(path.read_bytes()), TargetOptions(target))

    size = path.stat().st_size
    for target in TARGETS:
        what = f"Read and partition {size / 1e6:.0f} MB, `{target}`"
        reaches.add(what, median_seconds([partial(split, target)], 1)[0], "at most", 1, " s")
        tracemalloc.start()
        split(target)
        reaches.add("Its peak memory over the file's size", tracemalloc.get_traced_memory()[1] / size, "at most", 2)
        tracemalloc.stop()


def many_nodes(reaches: Reaches) -> None:
    models = [read_model(chain(count, ["TANH", "LOGISTIC", "L2_NORMALIZATION"])) for count in (10_000, 100_000)]
    for target in TARGETS:
        few, many = median_seconds([partial(plan_for, model, TargetOptions(target)) for model in models], 7, rounds=7)
        reaches.add(f"Partition 10,000 nodes, `{target}`", few, "at most", 1, " s")
        reaches.add("100,000 nodes, over that", many / few, "at most", 15)


def refusals(reaches: Reaches) -> None:
    net = GraphBuilder()
    vast = packed(net.graph(net.op("TANH", net.input((100_000, 250_000)))))
    with own_server() as api:
        for what, content in (
            ("a 100 GB tensor", vast),
            ("5,000 tables that share one long vector", sharing_one_vector()),
        ):
            start = time.perf_counter()
            assert api.http.post("/models", content=content).is_client_error
            reaches.add(f"Refuse {what}, over HTTP", time.perf_counter() - start, "at most", 1, " s")


def main() -> None:
    print_hardware()
    reaches = Reaches()
    with tempfile.NamedTemporaryFile() as built:
        if len(sys.argv) == 1:
            Path(built.name).write_bytes(exported(seeded("ResNet-50")))
        large_model(reaches, Path([*sys.argv[1:], built.name][0]))
    many_nodes(reaches)
    if movenet := public(PUBLIC["MoveNet"]):
        command = partial(subprocess.run, [*LITESPLIT, "partition", movenet], check=True, stdout=subprocess.DEVNULL)
        reaches.add(
            "`litesplit partition` on MoveNet, with start-up", median_seconds([command], 3)[0], "at most", 1.5, " s"
        )
    refusals(reaches)
    reaches.finish()


if __name__ == "__main__":
    main()
