"""A request's reply is the same alone, after any other requests, and in any batch.

`python -m tests.fuzz.isolation [SEED]` holds that for every operator case and every real model. The tests take a slice.
"""

import json
import sys
from contextlib import suppress
from functools import partial

import numpy as np
import torch

from benchmarks.models import FOLDER
from litesplit.engine.options import Precision, RunOptions, TargetOptions
from litesplit.engine.runtime.backends.executable import complete
from litesplit.engine.runtime.backends.torch.device import open_device
from litesplit.engine.runtime.runner import ModelRunner, SequenceState
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import LitesplitError
from litesplit.system.processes import Crashed, isolated
from tests import graphs
from tests.engine.cases import CASES
from tests.shared_models import content_of, relative_error, sample_for

PLANS = [("torch", Precision.EXACT), ("cpu", Precision.EXACT), ("cpu", Precision.FAST), ("litert-gpu", Precision.EXACT)]
# Sums run in another order in a batch.
_BATCH_TOLERANCE = 1e-3


def detections(seed):
    """From none to four boxes that pass the threshold."""
    rng = np.random.default_rng(seed)
    logits = rng.uniform(0.5, 1, (1, 4, 3)) * (rng.random((1, 4, 1)) < rng.random())
    return {"shifts": rng.normal(size=(1, 4, 4)).astype("f"), "logits": logits.astype("f")}


def _index(seed):
    return {"i": np.array([seed % 4], np.int32)}


def subjects(with_real_models=False):
    """Each is a name, a model's bytes, and a function from a seed to a sample."""
    yield from ((f"detector-{n}", graphs.detector(n), detections) for n in (1, 2, 3))
    yield "random", graphs.noisy_lookup(), _index
    yield "variables", graphs.accumulator(), _index
    yield from ((str(case), case.content, case.sample) for case in CASES if not case.refused and not case.fault)
    for case in json.loads((FOLDER / "cases.json").read_text()) if with_real_models else ():
        if case.get("arithmetic"):
            model = read_model(content := content_of(case))
            yield case["name"], content, partial(sample_for, case, model, model.entry_points[0])


def _spoiled(sample, rng):
    """The sample with floats that leave their mark on any memory that is read again."""
    marks = [np.nan, np.inf, 1e30, 0]
    with np.errstate(over="ignore"):
        return {name: np.full_like(x, rng.choice(marks)) if x.dtype.kind == "f" else x for name, x in sample.items()}


def _replies(runner, options, samples):
    requests = [runner.request(sample, options) for sample in samples]
    complete(runner.start(requests))
    return [str(each.batch.error or "") or runner.result(each) for each in requests]


def _parts(values):
    """The values as real numbers, of which a complex one is two."""
    return np.stack([values.real, values.imag]) if values.dtype.kind == "c" else values


def _assert_same_reply(got, wanted, tolerance, when):
    if isinstance(got, str) or isinstance(wanted, str):
        assert got == wanted, when
        return
    assert [ran.backend for ran in got.partitions] == [ran.backend for ran in wanted.partitions], when
    for name, right in wanted.outputs.items():
        ours = got.outputs[name]
        assert (ours.dtype, ours.shape) == (right.dtype, right.shape), when
        if tolerance and right.dtype.kind in "fcV":
            assert relative_error(_parts(ours), _parts(right)) <= max(tolerance, 1e-2 * (right.itemsize == 2)), when
        else:
            np.testing.assert_array_equal(ours, right, when)


def check(content, sample_of, seed, plans=PLANS):
    rng, model = np.random.default_rng(seed), read_model(content)
    for target, precision in plans:
        options = RunOptions(model.entry_points[0].key, TargetOptions(target), precision)
        own, *others = (sample_of(int(each)) for each in rng.integers(1 << 20, size=4))
        # Such values may keep a loop going for ever.
        if all(node.op != "WHILE" for graph in model.graphs for node in graph.nodes):
            others.append(_spoiled(others[0], rng))
        runner = ModelRunner(model, open_device("cpu"), strict=True)
        (alone,) = _replies(runner, options, [own])
        for other in others:
            # As a step of a sequence, so that state is left behind too.
            with suppress(LitesplitError):
                runner.run(other, options, runner.run(other, options, SequenceState()).state)
            _assert_same_reply(*_replies(runner, options, [own]), alone, 0, f"{target} {precision}, after another")
        place = int(rng.integers(len(others) + 1))
        batch = _replies(runner, options, [*others[:place], own, *others[place:]])
        _assert_same_reply(batch[place], alone, _BATCH_TOLERANCE, f"{target} {precision}, in a batch")


def _problem(content, sample_of, seed):
    try:
        check(content, sample_of, seed)
    except AssertionError as error:
        return " ".join(str(error).split())[:200]
    return None


def main(seed):
    """Each model is tried in a fork, since LiteRT may crash on it."""
    torch.set_num_threads(1)
    checked = failed = 0
    for name, content, sample_of in subjects(with_real_models=(FOLDER / "cases.json").exists()):
        try:
            problem = isolated(partial(_problem, content, sample_of, seed), 600)
        except Crashed as crash:
            problem = f"the process {crash}"
        checked, failed = checked + 1, failed + bool(problem)
        if problem:
            print(f"{name}: {problem}", flush=True)
    print(f"{checked - failed} of {checked} models keep their requests apart")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 0))
