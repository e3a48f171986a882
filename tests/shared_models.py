"""Real models, which live outside the repository."""

import json

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benchmarks.models import FOLDER
from litesplit.engine.litert.interpreter import invoke, resize
from tests.slices import sliced

TOLERANCE = {"float": 1e-4, "integer": 2e-2, "mixed": 2e-2, "hybrid": 5e-2}
needs_models = pytest.mark.skipif(
    not (FOLDER / "cases.json").exists(), reason=f"no test models in {FOLDER}: set LITESPLIT_TEST_MODELS"
)


def each_model(applies, one_in=1, first=None):
    if not (FOLDER / "cases.json").exists():
        return pytest.mark.parametrize("case", [pytest.param(None, marks=needs_models)])
    cases = [case for case in json.loads((FOLDER / "cases.json").read_text()) if applies(case)]
    cases.sort(key=lambda case: case["name"] != first)
    return pytest.mark.parametrize("case", sliced(cases, one_in), ids=lambda case: case["name"])


def content_of(case):
    return (FOLDER / case["file"]).read_bytes()


def named(name):
    return next(FOLDER.glob(f"*/{name}.*")).read_bytes()


def photo():
    return (FOLDER / "inputs" / "grace_hopper.bmp").read_bytes()


def sample_for(case, model, signature, seed):
    rng, shapes = np.random.default_rng(seed), case.get("shapes", [{}])
    inputs = {}
    for name, index in signature.inputs.items():
        tensor = model.graphs[signature.subgraph].tensors[index]
        dtype, shape = tensor.dtype.numpy, shapes[seed % len(shapes)].get(name, tensor.shape)
        if name in case.get("values", {}):
            values = case["values"][name]
        elif dtype.kind == "f":
            values = rng.uniform(*case.get("ranges", {}).get(name, (-1, 1)), shape)
        elif dtype.kind == "b":
            values = rng.random(shape) < 0.3
        else:
            whole = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize <= 2 else (0, 9)
            values = rng.integers(*case.get("ranges", {}).get(name, whole), shape, endpoint=True)
        inputs[name] = np.asarray(values, dtype)
    return inputs


class Oracle:
    """One signature of a file in LiteRT, which keeps its state from call to call."""

    def __init__(self, content, signature, kernels=OpResolverType.BUILTIN_REF):
        self.lite, self.signature = Interpreter(model_content=content, experimental_op_resolver_type=kernels), signature

    def __call__(self, inputs):
        if self.lite.get_signature_list():
            return self.lite.get_signature_runner(self.signature.key)(**inputs)
        indices, arrays = list(self.signature.inputs.values()), [inputs[name] for name in self.signature.inputs]
        resize(self.lite, indices, arrays)
        outputs = invoke(self.lite, indices, arrays, list(self.signature.outputs.values()))
        return dict(zip(self.signature.outputs, outputs, strict=True))


def relative_error(got, wanted):
    got, wanted = got.astype(float), wanted.astype(float)
    differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
    scale = max(np.linalg.norm(wanted[np.isfinite(wanted)]), 0.01 * np.sqrt(max(wanted.size, 1)))
    return np.linalg.norm(got[differs] - wanted[differs]) / scale


def assert_right(case, outputs, answers):
    """`answers` are from LiteRT's reference kernels and its optimised ones. An integer model equals the first."""
    assert outputs.keys() == answers[0].keys()
    for name, got in outputs.items():
        reference, optimised = answers[0][name], answers[-1][name]
        assert (got.dtype, got.shape) == (reference.dtype, reference.shape)
        if case["arithmetic"] == "integer":
            assert relative_error(got, reference) <= (1e-5 if got.dtype.kind == "f" else 0)
        else:
            limit = max(TOLERANCE[case["arithmetic"]], 2 * relative_error(optimised, reference))
            assert min(relative_error(got, reference), relative_error(got, optimised)) <= limit
