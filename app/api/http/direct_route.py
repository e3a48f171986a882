"""A route class for inference, where FastAPI's dependency solving would be much of a small request's cost."""

from collections.abc import Callable
from typing import Any

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from litesplit.workers.ipc.messages import StepOutcome
from litesplit.workers.pool.delivery import Delivery


class DirectRoute(APIRoute):
    """Calls its endpoint with the request alone, sends the `Response` that it returns, and settles a step."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        super().__init__(path, endpoint, **options)
        self.app = self._call_endpoint

    async def _call_endpoint(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, outcome = scope["state"], StepOutcome.NOT_SENT
        delivery = state["delivery"] = Delivery(state["caller"])
        try:
            response = await self.endpoint(Request(scope, receive))
            if delivery.tell_worker and state["connection"].has_client_left():
                raise ClientDisconnect
            # From here the client may see a 200, whatever becomes of the rest.
            outcome = StepOutcome.IN_DOUBT
            await response(scope, receive, send)
            if "is_cut_off" not in state:
                outcome = StepOutcome.SENT
        finally:
            delivery.settle(outcome)
            del state["delivery"]
