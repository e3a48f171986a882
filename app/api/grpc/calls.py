"""What every gRPC request passes through: its id, the key check, limits, its status, metrics and the access log."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from grpc import StatusCode
from grpc.aio import EOF, InternalError

from litesplit.api.codec.offload import in_thread_if_large
from litesplit.api.codec.replies import Buffer
from litesplit.api.http.access import AccessControl
from litesplit.api.http.buffers import BodyAllowance, Buffers
from litesplit.api.http.errors import STATUSES, known_error
from litesplit.api.service.service import Service
from litesplit.errors import DeadlineExceeded, LitesplitError, MalformedRequest
from litesplit.logs import begin_request, log_request
from litesplit.workers.ipc.messages import StepOutcome
from litesplit.workers.pool.link import Delivery

# By the HTTP status of the same error, under which it is also counted and logged.
STATUS_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    409: StatusCode.FAILED_PRECONDITION,
    413: StatusCode.RESOURCE_EXHAUSTED,
    422: StatusCode.INVALID_ARGUMENT,
    429: StatusCode.RESOURCE_EXHAUSTED,
    500: StatusCode.INTERNAL,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
    507: StatusCode.RESOURCE_EXHAUSTED,
}
# Clients refuse more than 8 KiB of trailers, and escaping can triple a message.
_MAX_DETAIL_BYTES = 2048
# A cancelled call's deadline has passed if it has less left than this, since the client's clock started first.
_DEADLINE_SLACK_SECONDS = 0.02
# HTTP/2 sends this much without waiting for the client.
_FIRST_WINDOW_BYTES = 65_535


@dataclass(slots=True)
class Shared:
    """What the calls of one process share."""

    service: Service
    buffers: Buffers
    access: AccessControl
    stopping: asyncio.Event = field(default_factory=asyncio.Event)


class GrpcCall:
    """One call of a method, which for a stream holds many requests."""

    __slots__ = ("context", "delivery", "metadata", "method", "service", "shared", "start")

    def __init__(self, shared: Shared, method: "Method", context: Any) -> None:
        self.shared = shared
        self.service = shared.service
        self.method = method
        self.context = context
        self.start = time.perf_counter()
        # For a unary call, that of its one request. A stream takes only the caller from it.
        self.delivery = Delivery("")
        self.metadata: dict[str, str] = dict(context.invocation_metadata())
        context.set_trailing_metadata((("x-request-id", begin_request(self.metadata.get("x-request-id", ""))),))

    def check_key(self) -> None:
        if not self.method.is_health:
            authorization = self.metadata.get("authorization", "").encode(errors="replace")
            self.delivery.caller = self.shared.access.check_key(authorization, self.method.needs_admin)

    def new_allowance(self) -> BodyAllowance:
        """An allowance for one message. gRPC shows only whole ones, so it never waits, and is never dropped."""
        return BodyAllowance(self.shared.buffers, lambda: None)

    def cancellation(self) -> LitesplitError:
        left = self.context.time_remaining()
        if left is not None and left < _DEADLINE_SLACK_SECONDS:
            return DeadlineExceeded("The call's deadline passed.")
        return MalformedRequest("The client left before the request was answered.")

    def check_time_for_reply(self) -> None:
        """Raise if the client might give up while a step's reply is on its way, and then send the step again."""
        left = self.context.time_remaining()
        if left is not None and left < min(_DEADLINE_SLACK_SECONDS, time.perf_counter() - self.start):
            raise DeadlineExceeded("Too little of the call's deadline was left to answer the step: allow more time.")

    async def read_until_stopping(self) -> Any:
        """The next message, or EOF after the last, or None once the server stops."""
        reading, stopping = asyncio.ensure_future(self.context.read()), asyncio.create_task(self.shared.stopping.wait())
        try:
            await asyncio.wait([reading, stopping], return_when=asyncio.FIRST_COMPLETED)
            return reading.result() if reading.done() else None
        finally:
            reading.cancel()
            stopping.cancel()

    async def write(self, message: bytes) -> None:
        try:
            await self.context.write(message)
        except InternalError as error:
            raise self.cancellation() from error

    def count(self, start: float, error: LitesplitError | None) -> None:
        """Count and log one request, which began at that `perf_counter`."""
        status = STATUSES[type(error)] if error else 200
        seconds = time.perf_counter() - start
        self.service.usage.count_request("gRPC", self.method.path, status, seconds)
        if self.service.config.access_log or not (self.method.is_health or (self.method.is_frequent and not error)):
            log_request("gRPC", self.method.path, status, seconds, error.code if error else None)

    async def abort(self, error: LitesplitError) -> None:
        trailers = (*self.context.trailing_metadata(), ("litesplit-code", error.code))
        # That error says that the client has left, and the failure is logged already.
        with suppress(InternalError):
            await self.context.abort(STATUS_CODES[STATUSES[type(error)]], detail(error), trailers)


@dataclass(frozen=True, slots=True)
class Method:
    path: str
    # It needs no key, and so its request, which could be large, is not read for it.
    is_health: bool = False
    needs_admin: bool = False
    # Its successes are logged only with --access-log.
    is_frequent: bool = False


# From a request's bytes to the pieces of its response's.
Answer = Callable[[GrpcCall, bytes], Awaitable[list[Buffer]]]


def detail(error: LitesplitError) -> str:
    return str(error).encode(errors="backslashreplace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")


async def joined(pieces: list[Buffer], allowance: BodyAllowance) -> bytes:
    """A response's bytes, which take the place of its request's in the allowance."""
    allowance.release()
    allowance.is_reply = True
    allowance.add(size := sum(map(len, pieces)))
    return await in_thread_if_large(size, lambda: b"".join(pieces))


async def answer_unary(shared: Shared, method: Method, answer: Answer, _: object, context: Any) -> bytes | None:
    """Answer a call of one request. It is registered as a stream, so that its key is checked before it is read."""
    call = GrpcCall(shared, method, context)
    allowance = call.new_allowance()
    failure = None
    # gRPC holds the response until the client has read it.
    context.add_done_callback(lambda _: allowance.release())
    try:
        call.check_key()
        message = b""
        if not method.is_health:
            message = await only_message(context, shared.service.config.timeout)
            allowance.add(len(message), is_complete=True)
        response = await joined(await answer(call, message), allowance)
        if call.delivery.tell_worker:
            await _prepare_step_reply(call, len(response))
        return response
    except asyncio.CancelledError:
        failure = call.cancellation()
        call.delivery.settle(StepOutcome.NOT_SENT)
        allowance.release()
        raise
    except Exception as error:
        failure = known_error(error)
    finally:
        call.count(call.start, failure)
    call.delivery.settle(StepOutcome.NOT_SENT)
    await call.abort(failure)
    return None


async def answer_counted_stream(
    shared: Shared, method: Method, answer: Callable[[GrpcCall], Awaitable[None]], _: object, context: Any
) -> None:
    """Answer a stream that counts as one request. `answer` reads and writes its messages."""
    call = GrpcCall(shared, method, context)
    failure = None
    try:
        call.check_key()
        await answer(call)
    except Exception as error:
        failure = known_error(error)
    finally:
        call.count(call.start, failure)
    if failure:
        await call.abort(failure)


async def _prepare_step_reply(call: GrpcCall, size: int) -> None:
    """Raise unless the client still waits, and settle the step. gRPC does not say what became of a unary response."""
    try:
        await call.context.send_initial_metadata(())
    except InternalError as error:
        raise call.cancellation() from error
    call.check_time_for_reply()
    if size <= _FIRST_WINDOW_BYTES:
        call.delivery.settle(StepOutcome.SENT)
        return

    def settle(_: object) -> None:
        is_late = isinstance(call.cancellation(), DeadlineExceeded)
        call.delivery.settle(StepOutcome.IN_DOUBT if is_late else StepOutcome.SENT)

    call.context.add_done_callback(settle)


async def only_message(context: Any, seconds: float) -> bytes:
    try:
        async with asyncio.timeout(seconds):
            message: bytes = await context.read()
    except TimeoutError:
        raise MalformedRequest(f"The message did not arrive within {seconds:g} s: send it again.") from None
    if message is EOF:
        raise MalformedRequest("The call ended without a message, or with one that was too large.")
    return message
