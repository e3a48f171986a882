"""Each rewrite, on seeded random nodes, against LiteRT's answer for the model as it was."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from litesplit.engine.litert.evaluation import Evaluator
from litesplit.engine.litert.shapes import settled
from litesplit.engine.mobile.fix.editing.pruning import compacted
from litesplit.engine.mobile.fix.editing.site import Draft
from litesplit.engine.mobile.fix.rewrites.registry import all_rewrites
from litesplit.engine.mobile.fix.search.backtracking import replace_nodes
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model
from tests.engine.harness import Case, T, assert_same
from tests.engine.rewrites.cases import MODELS

MATCHES, MAX_DRAWS = 8, 150
SAMPLES = 3


def rewritten(model, rewrite):
    """The model with the rewrite applied wherever it matches, or None if that is nowhere."""
    model, unsettled = settled(model, must_fit=True)
    draft = Draft(model, 0, unsettled=unsettled[0], masks=set(), evaluator=Evaluator())
    matches = replace_nodes(draft, rewrite, model.graphs[0].nodes)
    edited = replace(model, graphs=(draft.finished(), *model.graphs[1:]))
    return read_model(write_model(compacted(edited, model))) if matches else None


def opened(content):
    return Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)


def inputs_for(drawn, content, seed):
    """A case draws its own. Other models' plain integers are indices or masks, so 0 or 1."""
    if isinstance(drawn, Case):
        return list(drawn.sample(seed).values())
    rng = np.random.default_rng(seed)
    specs = (T(np.dtype(each["dtype"]).name, tuple(each["shape"])) for each in opened(content).get_input_details())
    return [(spec.between(0, 1) if spec.dtype in ("int32", "int64") else spec).draw(rng) for spec in specs]


def answers(content, inputs):
    """The outputs by position, from LiteRT's interpreter and none of our code."""
    interpreter = opened(content)
    interpreter.allocate_tensors()
    for details, values in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], values)
    interpreter.invoke()
    return dict(enumerate(interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()))


@pytest.mark.parametrize("rewrite", all_rewrites(), ids=lambda rewrite: rewrite.name)
def test_it_keeps_literts_answer_and_declares_true_shapes(rewrite):
    rng, matches = np.random.default_rng(0), 0
    for _ in range(MAX_DRAWS):
        drawn = MODELS[rewrite.name](rng)
        model = read_model(getattr(drawn, "content", drawn))
        if new := rewritten(model, rewrite):
            for inputs in (inputs_for(drawn, model.source, seed) for seed in range(SAMPLES)):
                assert_same(answers(new.source, inputs), answers(model.source, inputs))
            # The GPU takes shapes from the file, where the CPU computes them again.
            assert settled(new, must_fit=True)[0] is new, drawn
            matches += 1
        if matches == MATCHES:
            return
    pytest.fail(f"only {matches} of {MAX_DRAWS} draws matched")


def test_every_case_has_its_rewrite():
    assert MODELS.keys() == {rewrite.name for rewrite in all_rewrites()}
