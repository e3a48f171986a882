"""A step that its caller does not see succeed leaves the state as it was, or else the sequence is lost."""

import asyncio
import json
import socket
import time
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from grpc.aio import EOF
from tritonclient.grpc import InferenceServerClient, InferRequestedOutput
from tritonclient.utils import InferenceServerException

from litesplit.api.grpc import streaming
from litesplit.api.grpc.calls import GrpcCall
from litesplit.config import Limits
from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.tflite.graph import Signature
from litesplit.errors import DeadlineExceeded, MalformedRequest, SequenceLost, TooManySequences, UnknownSequence
from litesplit.workers.ipc.messages import Infer, Inferred, SequenceStep, StepOutcome, WorkerEnded
from litesplit.workers.pool.link import Delivery
from litesplit.workers.pool.routing import Pool
from tests.graphs import GraphBuilder, accumulator, flexbuffer, handle, initializer, packed, read
from tests.service import test_turns
from tests.service.client import ok
from tests.service.test_grpc import given, message, stream

SENT, NOT_SENT, IN_DOUBT = StepOutcome


@pytest.fixture
def worker(monkeypatch):
    return test_turns.Worker(monkeypatch, max_sequences=1)


def ask(worker, starts=False, ends=False, i=0, sequence="s", caller="", target="torch"):
    step = SequenceStep(sequence, starts, ends, caller=caller)
    return worker.ask("total", {"i": np.int32([i])}, target, signature="add", step=step)


def total(worker, call_id, outcome=SENT):
    worker.outcome = outcome
    reply = worker.reply(call_id)
    worker.outcome = SENT
    return type(reply.error) if reply.error else reply.result.outputs["total"].item()


@pytest.mark.parametrize("place", [{}, {"starts": True}, {"ends": True}], ids=["middle", "start", "end"])
@pytest.mark.parametrize(("outcome", "following"), [(NOT_SENT, 103), (IN_DOUBT, SequenceLost)])
def test_a_step_waits_to_hear_what_became_of_the_one_before(worker, place, outcome, following):
    assert [total(worker, ask(worker, starts=True)), total(worker, ask(worker))] == [101, 102]
    unsettled, behind = ask(worker, i=2, **place), ask(worker)
    total(worker, unsettled, None)
    assert not worker.role.has_work
    worker.role.steps.settle(unsettled, outcome)
    assert total(worker, behind) == following
    assert total(worker, ask(worker, starts=True)) == 101
    assert worker.is_empty()


@pytest.mark.parametrize(("name", "waits"), [("", False), ("other", False), ("prod", True)])
def test_a_step_on_another_model_waits_only_if_it_came_under_the_same_name(monkeypatch, name, waits):
    worker = test_turns.Worker(monkeypatch)
    unsettled, other = (
        worker.ask(model, {"i": np.int32([0])}, signature="add", step=SequenceStep("1", True, False, name))
        for model, name in (("total", "prod"), ("other total", name))
    )
    worker.outcome = None
    worker.turns(50)
    assert unsettled in worker.replies and (other not in worker.replies) == waits
    worker.role.steps.settle(unsettled, SENT)
    assert total(worker, other) == 1001


@pytest.mark.parametrize("turns", range(4))
def test_a_step_that_is_cancelled_at_any_moment_never_counts(worker, turns):
    total(worker, ask(worker, starts=True, target="litert-gpu"))
    cancelled, behind = ask(worker, i=2, target="litert-gpu"), ask(worker, target="litert-gpu")
    worker.outcome = None
    worker.turns(turns)
    worker.role.cancel(cancelled)
    assert total(worker, behind) == 102
    assert worker.is_empty()


def test_a_first_step_that_is_not_answered_opens_nothing(worker):
    total(worker, ask(worker, starts=True), NOT_SENT)
    assert total(worker, ask(worker)) is UnknownSequence
    assert total(worker, ask(worker, starts=True, sequence="another")) == 101


def test_each_caller_has_the_limit_on_sequences_to_itself(worker):
    starts = [ask(worker, starts=True, sequence=name, caller=caller) for caller in "ab" for name in "st"]
    assert [total(worker, call_id) for call_id in starts] == [101, TooManySequences] * 2
    assert total(worker, ask(worker, starts=True, sequence="t", caller="a")) is TooManySequences
    assert [total(worker, ask(worker, caller=caller)) for caller in "abc"] == [102, 102, UnknownSequence]


def test_state_that_litert_changes_in_place_is_lost_with_a_step_that_does_not_count(worker, monkeypatch):
    net = GraphBuilder()
    at, key = net.input((1,), "int64", name="at"), net.input((1, 1, 1, 1), name="key")
    caches = [net.tensor((1, 3, 1, 1)), net.tensor((1, 3, 1, 1))]
    net.node("odml.update_kv_cache", [at, key, key], caches, custom_options=flexbuffer(kv_cache_max=3, num_layers=1))
    monkeypatch.setitem(test_turns.MODELS, "cache", packed(net.graph(net.op("ADD", *caches, name="y"))))

    def step(at, outcome=SENT):
        worker.outcome = outcome
        inputs = {"at": np.int64([at]), "key": np.ones((1, 1, 1, 1), np.float32)}
        return worker.reply(worker.ask("cache", inputs, step=SequenceStep("s", at == 0, False)))

    step(0)
    step(1, NOT_SENT)
    assert isinstance(step(2).error, SequenceLost)
    step(0)
    assert step(2).result.outputs["y"].ravel().tolist() == [2, 0, 2]


def test_only_its_caller_learns_that_a_sequence_was_lost():
    async def outcomes():
        answers = iter(
            [
                Inferred([], "m", "torch", "exact", 1, 0, 0, 1, ticket=1),
                WorkerEnded(True),
                UnknownSequence(),
                UnknownSequence(),
            ]
        )

        async def call(*_):
            if isinstance(answer := next(answers), Exception):
                raise answer
            return answer

        pool = Pool([Mock(load=0, call=call, status=Mock(role="inference"))], Limits())
        for caller, starts in ("a", True), ("a", False), ("b", False), ("a", False):
            job = Infer(
                "m", "k", {}, 1, TargetOptions(), Precision.EXACT, SequenceStep("s", starts, False, caller=caller)
            )
            yield type(*await asyncio.gather(pool.infer(job, 0, Delivery(caller)), return_exceptions=True))

    async def listed():
        return [each async for each in outcomes()]

    assert asyncio.run(listed()) == [Inferred, SequenceLost, UnknownSequence, SequenceLost]


def test_a_step_is_not_answered_in_the_last_moment_of_a_grpc_deadline():
    def call(left):
        return SimpleNamespace(start=time.perf_counter() - 1, context=Mock(time_remaining=lambda: left))

    GrpcCall.check_time_for_reply(call(0.1))
    with pytest.raises(DeadlineExceeded):
        GrpcCall.check_time_for_reply(call(0.001))


def counter():
    """Each step adds 1 to a total that begins at 100. It also gives `size` zeros, and its text back."""
    net = GraphBuilder()
    net.node("CALL_ONCE", [], [], init_subgraph_index=1)
    size, text, resource = net.input((1,), "int32"), net.input((1,), "string"), handle(net)
    added = net.op("ADD", read(net, resource), net.constant([1]))
    net.node("ASSIGN_VARIABLE", [resource, added], [])
    zeros = net.op("FILL", size, net.constant(0), shape=(-1,), dtype="float32")
    signature = Signature("default", 0, {"size": size, "text": text}, {"total": added, "zeros": zeros, "text": text})
    return packed(net.graph(added, zeros, text), initializer(100), signatures=(signature,))


@pytest.fixture
def counted(api, request):
    """A sequence at 101, with a function that takes its next step and gives the total or the status."""
    model, sequence_id = api.upload(counter()), request.node.name

    def step(**place):
        reply = api.infer(model, {"size": [1], "text": ["a"]}, sequence_id=sequence_id, **place)
        return ok(reply)["outputs"]["total"]["data"][0] if reply.is_success else reply.status_code

    assert step(sequence_start=True) == 101
    return SimpleNamespace(model=model, sequence_id=sequence_id, step=step)


def step_with_unfit_output(api, model, place):
    """The text of the refusal of a step that runs, and asks for the classes of a string."""
    inputs = [
        {"name": "size", "datatype": "INT32", "shape": [1], "data": [1]},
        {"name": "text", "datatype": "BYTES", "shape": [1], "data": ["a"]},
    ]
    body = {"inputs": inputs, "outputs": [{"name": "text", "parameters": {"classification": 1}}], "parameters": place}
    return api.http.post(f"/v2/models/{model}/infer", json=body).text


def tensors():
    return given(np.int32([1]), "size") + given(np.array([b"a"], object), "text")


@pytest.mark.parametrize("protocol", ["http", "grpc", "stream"])
def test_a_step_whose_reply_cannot_be_encoded_does_not_count(api, counted, protocol):
    place = {"sequence_id": counted.sequence_id, "sequence_end": True}
    if protocol == "http":
        refusal = step_with_unfit_output(api, counted.model, place)
    else:
        with InferenceServerClient(api.server.grpc_address) as client, stream(client) as reply:
            asked = {"outputs": [InferRequestedOutput("text", 1)], **place}
            try:
                (client.infer if protocol == "grpc" else client.async_stream_infer)(counted.model, tensors(), **asked)
                refusal = reply().message()
            except InferenceServerException as error:
                refusal = error.message()
    assert "cannot be classified" in refusal
    assert counted.step() == 102


def connection_with_step(api, counted, size):
    body = json.dumps(
        {"model_id": counted.model, "inputs": {"size": [size], "text": ["a"]}, "sequence_id": counted.sequence_id}
    )
    connection = socket.create_connection(("127.0.0.1", api.server.port))
    connection.sendall(f"POST /infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


def test_a_reply_that_breaks_off_loses_the_sequence(api, counted):
    with connection_with_step(api, counted, 20_000_000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert [counted.step(), counted.step(sequence_start=True)] == [409, 101]


def test_a_step_whose_client_has_left_does_not_count(api, counted):
    # A reply that is being read holds the next step back until its client is gone.
    with connection_with_step(api, counted, 20_000_000) as slow:
        read_so_far = slow.recv(12)
        connection_with_step(api, counted, 1).close()
        while not read_so_far.endswith(b"\r\n0\r\n\r\n"):
            read_so_far = read_so_far[-8:] + slow.recv(1 << 20)
    assert counted.step() == 103


@pytest.mark.parametrize(
    ("answered", "outcomes"),
    [(0, [(0, NOT_SENT)]), (1, [(0, SENT), (0, IN_DOUBT), (1, NOT_SENT)]), (2, [(0, SENT), (1, SENT)])],
)
def test_a_dropped_stream_loses_a_sequence_if_only_some_steps_sent_ahead_were_answered(monkeypatch, answered, outcomes):
    settled, numbers = [], count()
    sent = [message(parameters={"sequence_id": {"int64_param": 1}})] * 2
    writes = iter(range(answered))

    async def infer(service, request, delivery, *_, **__):
        number = next(numbers)
        delivery.tell_worker = lambda outcome: settled.append((number, outcome))
        return []

    async def read():
        return sent.pop() if sent else EOF

    async def write(_):
        while sent:
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        if next(writes, None) is None:
            raise MalformedRequest("The client left.")

    async def serve():
        call = Mock(metadata={}, write=write, **{"context.read": read, "service.config.limits": Limits()})
        call.shared.stopping = asyncio.Event()
        await streaming._Stream(call).serve()

    monkeypatch.setattr(streaming, "infer", infer)
    asyncio.run(serve())
    assert settled == outcomes


def test_steps_under_a_name_and_under_the_id_keep_their_order_in_a_stream(api):
    model = api.upload(accumulator(), name="ordered")
    with InferenceServerClient(api.server.grpc_address) as client, stream(client) as reply:
        for n in range(20):
            place = {"sequence_id": "ordered", "sequence_start": not n}
            client.async_stream_infer(["ordered", model][n % 2], given(np.int32([0]), "i"), **place)
        assert [reply().as_numpy("total").item() for _ in range(20)] == list(range(101, 121))
