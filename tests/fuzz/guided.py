"""A coverage-guided run: `python -m tests.fuzz.guided model|bundle|file|tensor [libFuzzer's flags]`."""

import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["litesplit"]):
    from tests.fuzz import decoders

from tests.fuzz import mutation

SEEDS = {
    "model": lambda: [mutation.some_model(random.Random(seed)) for seed in range(400)],
    "bundle": mutation.bundles,
    "file": mutation.input_files,
    "tensor": lambda: [
        b"[[1, 2.5]]",
        b'{"dtype":"int8","shape":[2],"b64":"AQI="}',
        b'{"dtype":"bool","shape":[],"data":true}',
    ],
}

if __name__ == "__main__":
    name, corpus = sys.argv.pop(1), tempfile.mkdtemp()
    for number, seed in enumerate(SEEDS[name]()):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([*sys.argv, corpus], getattr(decoders, name))
    atheris.Fuzz()
