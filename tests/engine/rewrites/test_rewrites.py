"""Each rewrite, on seeded random nodes, against LiteRT's answer for the model as it was."""

from dataclasses import replace

import numpy as np
import pytest

from litesplit.engine.litert.evaluation import Evaluator
from litesplit.engine.litert.shapes import settled
from litesplit.engine.mobile.fix.editing.draft import Draft
from litesplit.engine.mobile.fix.editing.pruning import compacted
from litesplit.engine.mobile.fix.equivalence import Original
from litesplit.engine.mobile.fix.rewrites.registry import all_rewrites
from litesplit.engine.mobile.fix.search.replacing import replace_nodes
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model
from tests.engine.rewrites.cases import MODELS

MATCHES, MAX_DRAWS = 8, 150


def rewritten(model, rewrite):
    """The model with the rewrite applied wherever it matches, or None if that is nowhere."""
    model, unsettled = settled(model, must_fit=True)
    draft = Draft(model, 0, unsettled=unsettled[0], masks=set(), evaluator=Evaluator())
    matches = replace_nodes(draft, rewrite, model.graphs[0].nodes)
    edited = replace(model, graphs=(draft.finished(), *model.graphs[1:]))
    return read_model(write_model(compacted(edited, model))) if matches else None


@pytest.mark.parametrize("rewrite", all_rewrites(), ids=lambda rewrite: rewrite.name)
def test_it_keeps_literts_answer_and_declares_true_shapes(rewrite):
    rng, matches = np.random.default_rng(0), 0
    for _ in range(MAX_DRAWS):
        drawn = MODELS[rewrite.name](rng)
        model = read_model(getattr(drawn, "content", drawn))
        if new := rewritten(model, rewrite):
            assert Original(model, model, ()).difference(new).problem is None, drawn
            # The GPU takes shapes from the file, where the CPU computes them again.
            assert settled(new, must_fit=True)[0] is new, drawn
            matches += 1
        if matches == MATCHES:
            return
    pytest.fail(f"only {matches} of {MAX_DRAWS} draws matched")


def test_every_case_has_its_rewrite():
    assert MODELS.keys() == {rewrite.name for rewrite in all_rewrites()}
