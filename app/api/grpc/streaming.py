"""`ModelStreamInfer`. Requests run at the same time, except those of one sequence, and are answered in their order."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from grpc.aio import EOF
from tritonclient.grpc.service_pb2 import ModelStreamInferResponse

from litesplit.api.grpc import wire
from litesplit.api.grpc.calls import GrpcCall, Method, Shared, detail, joined
from litesplit.api.grpc.inference import GrpcInferRequest, infer, parse_request
from litesplit.api.http.buffers import BodyAllowance
from litesplit.api.http.errors import known_error
from litesplit.api.service.open_inference import request_settings
from litesplit.errors import LitesplitError, NoWorker
from litesplit.workers.ipc.messages import StepOutcome
from litesplit.workers.pool.link import Delivery

# Past this many unanswered requests a stream is not read, and so flow control holds its client back.
_MAX_UNANSWERED = 128
# gRPC ends a write at once when its call is cancelled.
_LAST_WRITE_SECONDS = 1


@dataclass(slots=True, eq=False)
class _Exchange:
    """One request of a stream, from its reading until its response is written."""

    allowance: BodyAllowance
    delivery: Delivery
    sequence_id: str | None = None
    # Made by the next step of its sequence, if that is read before this one is answered.
    is_written: asyncio.Event | None = None


class _Answer(NamedTuple):
    message: bytes
    error: LitesplitError | None


class _Stream:
    def __init__(self, call: GrpcCall) -> None:
        self._call = call
        # In the order of their requests. None follows the last.
        self._answers: asyncio.Queue[asyncio.Task[_Answer] | None] = asyncio.Queue()
        self._unanswered: dict[asyncio.Task[_Answer], _Exchange] = {}
        self._room = asyncio.Semaphore(_MAX_UNANSWERED)
        # The latest unanswered step of each sequence. One model has several names, so the id alone is the key.
        self._steps: dict[str, _Exchange] = {}
        # For each of those sequences, the last step that was answered while a later one had been read already.
        self._sent_ahead: dict[str, Delivery] = {}
        # Held from a request's reading until it is parsed, so that steps find their order and none waits uncounted.
        self._parsing = asyncio.Lock()

    async def serve(self) -> LitesplitError | None:
        """Answer until the client is done or the server stops. Returns the error that ends the stream, if any."""
        reader = asyncio.create_task(self._read())
        stopping = asyncio.create_task(self._call.shared.stopping.wait())
        reader.add_done_callback(lambda _: self._answers.put_nowait(None))
        stopping.add_done_callback(lambda _: reader.cancel())
        ends_at_error = self._call.metadata.get("triton_grpc_error", "").lower() == "true"
        try:
            while task := await self._answers.get():
                message, error = await task
                if error and ends_at_error:
                    # The client reads every response before the status.
                    self._sent_ahead.clear()
                    return error
                await self._write(message, self._unanswered[task])
                del self._unanswered[task]
                self._room.release()
            if reader.cancelled():
                return NoWorker("The server is stopping: open another stream, and send what was not answered again.")
            reader.result()
            return None
        except LitesplitError as error:
            return error
        finally:
            # A client that sends steps ahead may have left before it read the answers to earlier ones. This comes
            # first, since settling the unanswered steps lets steps from other connections go ahead.
            for delivery in self._sent_ahead.values():
                delivery.settle(StepOutcome.IN_DOUBT)
            for running in reader, stopping, *self._unanswered:
                running.cancel()
            for exchange in self._unanswered.values():
                exchange.allowance.release()
                exchange.delivery.settle(StepOutcome.NOT_SENT)

    async def _write(self, message: bytes, exchange: _Exchange) -> None:
        if exchange.delivery.tell_worker:
            self._call.check_time_for_reply()
            await self._write_step(message, exchange)
        else:
            await self._call.write(message)
        self._note_written(exchange)

    async def _write_step(self, message: bytes, exchange: _Exchange) -> None:
        """A client may read the reply and leave before this task learns that it was written. The step then counts."""
        writing = asyncio.create_task(self._call.write(message))
        try:
            await asyncio.shield(writing)
        except asyncio.CancelledError:
            await asyncio.wait([writing], timeout=_LAST_WRITE_SECONDS)
            if writing.cancel():
                exchange.delivery.settle(StepOutcome.IN_DOUBT)
            elif not writing.cancelled() and not writing.exception():
                self._note_written(exchange)
            raise

    def _note_written(self, exchange: _Exchange) -> None:
        exchange.allowance.release()
        if exchange.sequence_id is None:
            return
        exchange.delivery.settle(StepOutcome.SENT)
        if exchange.is_written is None:
            del self._steps[exchange.sequence_id]
            self._sent_ahead.pop(exchange.sequence_id, None)
            return
        exchange.is_written.set()
        if exchange.delivery.is_sent:
            self._sent_ahead[exchange.sequence_id] = exchange.delivery

    async def _read(self) -> None:
        while await self._room.acquire() and await self._parsing.acquire():
            if (message := await self._call.context.read()) is EOF:
                return
            exchange = _Exchange(self._call.new_allowance(), Delivery(self._call.delivery.caller))
            task = asyncio.create_task(self._answer(message, exchange))
            self._unanswered[task] = exchange
            self._answers.put_nowait(task)
            del message

    async def _answer(self, message: bytes, exchange: _Exchange) -> _Answer:
        call = self._call
        start = time.perf_counter()
        request = failure = None
        try:
            try:
                request = await parse_request(message, call.service.config.limits)
            finally:
                self._parsing.release()
            earlier = self._queue_step(request, exchange)
            exchange.allowance.add(len(message), is_complete=True)
            if earlier:
                await earlier.wait()
            pieces = await infer(
                call.service, request, exchange.delivery, call.context.time_remaining(), in_stream=True
            )
            response = wire.field(ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, *pieces)
            return _Answer(await joined(response, exchange.allowance), None)
        except asyncio.CancelledError:
            failure = call.cancellation()
            raise
        except Exception as error:
            failure = known_error(error)
            exchange.allowance.release()
            about = {"id": request.id if request else "", "parameters": {"code": {"string_param": failure.code}}}
            refusal = ModelStreamInferResponse(error_message=detail(failure), infer_response=about)
            return _Answer(refusal.SerializeToString(), failure)
        finally:
            if failure:
                exchange.delivery.settle(StepOutcome.NOT_SENT)
            call.count(start, failure)

    def _queue_step(self, request: GrpcInferRequest, exchange: _Exchange) -> asyncio.Event | None:
        """Make the request, if it is a step, the last of its sequence. Returns what it must wait for, if anything."""
        if (sequence_id := request_settings(request.head.parameters).sequence_id) is None:
            return None
        exchange.sequence_id = key = str(sequence_id)
        earlier, self._steps[key] = self._steps.get(key), exchange
        if earlier is None:
            return None
        earlier.is_written = asyncio.Event()
        return earlier.is_written


async def answer_stream(shared: Shared, method: Method, _: object, context: Any) -> None:
    call = GrpcCall(shared, method, context)
    try:
        call.check_key()
    except LitesplitError as error:
        call.count(call.start, error)
        await call.abort(error)
    if failure := await _Stream(call).serve():
        await call.abort(failure)
