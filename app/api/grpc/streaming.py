"""`ModelStreamInfer`. Requests run at the same time, except those of one sequence, and are answered in their order."""

import asyncio
import time
from typing import Any, NamedTuple

from grpc.aio import EOF
from tritonclient.grpc.service_pb2 import ModelStreamInferResponse

from litesplit.api.grpc import wire
from litesplit.api.grpc.calls import Call, Method, Shared, detail, joined
from litesplit.api.grpc.inference import InferRequest, infer, parse_request
from litesplit.api.http.buffers import Share
from litesplit.api.http.errors import known_error
from litesplit.api.open_inference import request_settings
from litesplit.errors import LitesplitError, NoWorker

# Past this many unanswered requests a stream is not read, and so flow control holds its client back.
_MAX_UNANSWERED = 128


class _Answer(NamedTuple):
    message: bytes
    error: LitesplitError | None


class _Stream:
    def __init__(self, call: Call) -> None:
        self._call = call
        # In the order of their requests. None follows the last.
        self._answers: asyncio.Queue[asyncio.Task[_Answer] | None] = asyncio.Queue()
        self._unanswered: dict[asyncio.Task[_Answer], Share] = {}
        self._room = asyncio.Semaphore(_MAX_UNANSWERED)
        # The latest step of each sequence that has one under way.
        self._steps: dict[tuple[str, str], asyncio.Task[Any]] = {}
        # Held from a request's reading until it is parsed, so that steps find their order and none waits uncounted.
        self._parsing = asyncio.Lock()

    async def serve(self) -> LitesplitError | None:
        """Answer until the client is done or the server stops. Returns the error that ends the stream, if any."""
        reader, stopping = asyncio.create_task(self._read()), asyncio.create_task(self._call.shared.stopping.wait())
        reader.add_done_callback(lambda _: self._answers.put_nowait(None))
        stopping.add_done_callback(lambda _: reader.cancel())
        ends_at_error = self._call.metadata.get("triton_grpc_error", "").lower() == "true"
        try:
            while task := await self._answers.get():
                message, error = await task
                if error and ends_at_error:
                    return error
                await self._call.context.write(message)
                self._unanswered.pop(task).release()
                self._room.release()
            if reader.cancelled():
                return NoWorker("The server is stopping: open another stream, and send what was not answered again.")
            reader.result()
            return None
        finally:
            for running in reader, stopping, *self._unanswered:
                running.cancel()
            for share in self._unanswered.values():
                share.release()

    async def _read(self) -> None:
        while await self._room.acquire() and await self._parsing.acquire():
            if (message := await self._call.context.read()) is EOF:
                return
            share = self._call.new_share()
            task = asyncio.create_task(self._answer(message, share))
            self._unanswered[task] = share
            self._answers.put_nowait(task)
            del message

    async def _answer(self, message: bytes, share: Share) -> _Answer:
        start, request, failure = time.perf_counter(), None, None
        try:
            try:
                request = await parse_request(message, self._call.service.config.limits)
            finally:
                self._parsing.release()
            share.add(len(message), is_complete=True)
            await self._wait_for_earlier_step(request)
            pieces = await infer(self._call.service, request, self._call.context.time_remaining(), in_stream=True)
            response = wire.field(ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, *pieces)
            return _Answer(await joined(response, share), None)
        except asyncio.CancelledError:
            failure = self._call.cancellation()
            raise
        except Exception as error:
            failure = known_error(error)
            share.release()
            about = {"id": request.id if request else "", "parameters": {"code": {"string_param": failure.code}}}
            refusal = ModelStreamInferResponse(error_message=detail(failure), infer_response=about)
            return _Answer(refusal.SerializeToString(), failure)
        finally:
            self._call.count(start, failure)

    async def _wait_for_earlier_step(self, request: InferRequest) -> None:
        sequence_id, step = request_settings(request.head.parameters).sequence_id, asyncio.current_task()
        if sequence_id is None or step is None:
            return
        key = request.model_name, str(sequence_id)
        earlier, self._steps[key] = self._steps.get(key), step
        step.add_done_callback(lambda _: self._steps.get(key) is step and self._steps.pop(key))
        if earlier:
            await asyncio.wait([earlier])


async def answer_stream(shared: Shared, method: Method, _: object, context: Any) -> None:
    start, call = time.perf_counter(), Call(shared, method, context)
    try:
        call.check_key()
    except LitesplitError as error:
        call.count(start, error)
        await call.abort(error)
    if failure := await _Stream(call).serve():
        await call.abort(failure)
