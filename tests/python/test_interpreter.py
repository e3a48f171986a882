"""The same scripts, run against LiteRT's interpreter and against ours."""

from functools import partial

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

import litesplit
from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.reader import read_model
from tests.graphs import accumulator, counting_loop, echo, interrupted, lookup, nonzero, packed, scaler
from tests.shared_models import assert_right, content_of, each_model, sample_for

X = np.float32([[1, 2]])
SCRIPTS = []


def script(function):
    SCRIPTS.append(function)
    return function


def attempt(call, *arguments, **named):
    try:
        return call(*arguments, **named)
    except Exception as error:
        return type(error)


def ready(make, content):
    interpreter = make(model_content=content, num_threads=2)
    interpreter.allocate_tensors()
    return interpreter


def step(interpreter, *arrays):
    for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def recurrent():
    net = GraphBuilder()
    x, hidden = net.input((1, 2), name="x"), net.tensor((1, 2), is_variable=True, name="hidden")
    weights = net.constant(np.eye(2)), net.constant(np.eye(2) / 2), net.constant([0, 0])
    return packed(net.graph(net.op("RNN", x, *weights, hidden, shape=(1, 2), name="y")))


def flattening():
    net = GraphBuilder()
    return packed(net.graph(net.op("RESHAPE", net.op("NEG", net.input((1, 2))), net.constant([1, -1], "int32"))))


@script
def details_and_answers(make):
    interpreter = ready(make, interrupted())
    yield interpreter.get_input_details(), interpreter.get_output_details(), interpreter.get_tensor_details()
    yield interpreter.get_signature_list(), step(interpreter, np.ones((1, 8, 8, 4), np.float32))
    return interpreter


@script
def views_of_tensors(make):
    interpreter = ready(make, scaler())
    x, y = interpreter.tensor(0), interpreter.tensor(interpreter.get_output_details()[0]["index"])
    for value in 3, 4:
        x().fill(value)
        interpreter.invoke()
        yield y().copy(), x().copy()
    held = y()
    yield attempt(interpreter.invoke), attempt(interpreter.allocate_tensors)
    del held
    yield attempt(interpreter.invoke)
    return interpreter


@script
def results_are_copies(make):
    interpreter = ready(make, scaler())
    yield [step(interpreter, n * X) for n in range(3)]
    return interpreter


@script
def resizing(make):
    for content, shapes in (flattening(), [(3, 2), (2, 5), (4,)]), (interrupted(), [(2, 8, 8, 4), (1, 5, 9, 4)]):
        interpreter = ready(make, content)
        for shape in shapes:
            yield attempt(interpreter.resize_tensor_input, 0, shape, strict=True)
            interpreter.resize_tensor_input(0, shape)
            yield attempt(interpreter.invoke)
            interpreter.allocate_tensors()
            yield step(interpreter, np.arange(np.prod(shape), dtype=np.float32).reshape(shape))
            yield interpreter.get_output_details()
    return interpreter


@script
def outputs_whose_shapes_depend_on_values(make):
    interpreter = ready(make, nonzero())
    for mask in [1, 0, 1], [1, 1, 1], [0, 1, 0]:
        yield step(interpreter, np.array(mask, bool)), interpreter.get_output_details()
        yield interpreter.tensor(interpreter.get_output_details()[0]["index"])().copy()
    return interpreter


@script
def strings_and_loops(make):
    yield step(ready(make, echo("string", (2,))), np.array([b"a", b"bcd"]))
    interpreter = ready(make, counting_loop())
    yield [step(interpreter, X[0], np.array(limit, np.int32)) for limit in (0, 3)]
    return interpreter


@script
def variable_tensors(make):
    interpreter = ready(make, recurrent())
    yield [step(interpreter, X) for _ in range(3)], interpreter.get_tensor(1)
    interpreter.reset_all_variables()
    yield step(interpreter, X)
    interpreter.set_tensor(1, 10 * X)
    yield step(interpreter, X)
    interpreter.allocate_tensors()
    yield step(interpreter, X)
    return interpreter


@script
def signatures_that_share_resource_variables(make):
    interpreter = make(model_content=accumulator())
    yield interpreter.get_signature_list(), attempt(interpreter.get_signature_runner)
    yield attempt(interpreter.get_signature_runner, "absent")
    add, peek = map(interpreter.get_signature_runner, ("add", "peek"))
    yield add.get_input_details(), peek.get_output_details()
    yield [add(i=np.int32([i])) for i in (0, 2)], peek(x=np.float32([2]))
    interpreter.reset_all_variables()
    yield peek(x=np.float32([2])), attempt(add), attempt(add, j=np.int32([0])), attempt(add, i=np.float32([0]))
    yield add(i=np.int32([1]))
    return interpreter


@script
def mistakes(make):
    yield attempt(make), attempt(make, model_path="absent.tflite"), attempt(make, model_content=b"no model")
    yield attempt(make, model_content=scaler(), num_threads=0)
    interpreter = make(model_content=lookup())
    yield attempt(interpreter.invoke), attempt(interpreter.set_tensor, 0, np.int32([0]))
    interpreter.allocate_tensors()
    yield [attempt(interpreter.set_tensor, *pair) for pair in [(0, X), (0, np.int32([0, 1])), (99, X), (-1, X)]]
    yield attempt(interpreter.get_tensor, 99), attempt(interpreter.resize_tensor_input, 99, [1])
    yield attempt(step, interpreter, np.int32([3])), step(interpreter, np.int32([2]))
    return interpreter


def played(function, make):
    """All that the script saw, and its last interpreter."""
    seen, steps = [], function(make)
    try:
        while True:
            seen.append(next(steps))
    except StopIteration as end:
        return seen, end.value


def assert_alike(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert_alike(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif isinstance(theirs, np.ndarray):
        same = (
            partial(np.testing.assert_allclose, rtol=1e-5)
            if theirs.dtype.kind == "f"
            else np.testing.assert_array_equal
        )
        same(ours, theirs, strict=True)
    else:
        assert ours == theirs


@pytest.mark.parametrize("function", SCRIPTS)
@pytest.mark.parametrize(("settings", "backends"), [({"device": "cpu"}, set()), ({"target": "torch"}, {"torch"})])
def test_a_script_sees_what_it_sees_with_litert(function, settings, backends):
    ours, interpreter = played(function, partial(litesplit.Interpreter, **settings))
    assert_alike(ours, played(function, litert.Interpreter)[0])
    assert {part.backend for part in interpreter.last_run} == backends


def test_a_model_may_come_from_a_path(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(scaler())
    for given in path, str(path):
        interpreter = litesplit.Interpreter(given, target="torch")
        interpreter.allocate_tensors()
        assert (step(interpreter, X)[0].tolist(), len(interpreter.last_run)) == ([[2, 4]], 1)


def test_a_script_that_reads_inner_tensors_gets_litert():
    resolver = litesplit.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    make = partial(
        litesplit.Interpreter, experimental_preserve_all_tensors=True, experimental_op_resolver_type=resolver
    )
    interpreter = ready(partial(make, target="torch"), flattening())
    step(interpreter, X)
    assert (interpreter.get_tensor(1).tolist(), interpreter.last_run) == ([[-1, -2]], ())


def answers(interpreter, signature, samples):
    for sample in samples:
        if interpreter.get_signature_list():
            yield interpreter.get_signature_runner(signature.key)(**sample)
            continue
        for name, index in signature.inputs.items():
            interpreter.resize_tensor_input(index, sample[name].shape)
        interpreter.allocate_tensors()
        for name, index in signature.inputs.items():
            interpreter.set_tensor(index, sample[name])
        interpreter.invoke()
        yield {name: interpreter.get_tensor(index) for name, index in signature.outputs.items()}


@each_model(lambda case: case["group"] in ("stateful", "dynamic", "control", "special", "edge"))
def test_real_models_give_literts_answers_step_after_step(case):
    content, kinds = content_of(case), litert.OpResolverType
    for signature in (file := read_model(content)).entry_points:
        samples = [sample_for(case, file, signature, seed) for seed in range(3)]
        ours = litesplit.Interpreter(model_content=content, target="torch", strict=True)
        theirs = [
            litert.Interpreter(model_content=content, experimental_op_resolver_type=kernels)
            for kernels in [kinds.BUILTIN_REF, kinds.AUTO][bool(case.get("needs_xnnpack")) :]
        ]
        for got, *wanted in zip(*(answers(each, signature, samples) for each in (ours, *theirs)), strict=True):
            assert_right(case, got, wanted)
        assert "torch" in {part.backend for part in ours.last_run}
