"""What the routes work with, and the steps of an inference that all its protocols share."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import Request

from litesplit.api.catalog import Catalog
from litesplit.api.codec.schemas import StepFields
from litesplit.api.usage import Usage
from litesplit.config import Config
from litesplit.engine.dtypes import Array, DType
from litesplit.engine.requests import Files
from litesplit.errors import InputMismatch, MalformedRequest, NotRunnable, Quarantined, UnknownSignature
from litesplit.store.models import Record
from litesplit.workers.ipc.messages import Infer, Inferred, Step
from litesplit.workers.pool.routing import Pool

Signature = dict[str, Any]


@dataclass(slots=True)
class Service:
    config: Config
    pool: Pool
    catalog: Catalog
    usage: Usage
    buffered_bytes: int = 0

    async def runnable(self, reference: str) -> Record:
        record = await self.catalog.recent(reference)
        if record.get("quarantine"):
            raise Quarantined(record["quarantine"])
        if not record["runnable"]:
            raise NotRunnable(record["problem"])
        return record

    def deadline(self, timeout_ms: float | None = None) -> float:
        return time.monotonic() + (min(timeout_ms / 1000, self.config.timeout) if timeout_ms else self.config.timeout)

    async def infer(
        self,
        record: Record,
        signature: Signature,
        inputs: Mapping[str, Array | Files],
        asked: StepFields,
        top_k: int = 0,
    ) -> Inferred:
        choice = asked.choice(self.config.target)
        step = None
        if asked.sequence_id is not None:
            step = Step(str(asked.sequence_id), asked.sequence_start, asked.sequence_end)
        elif asked.sequence_start or asked.sequence_end:
            raise MalformedRequest("sequence_start and sequence_end need a sequence_id: add one.")
        job = Infer(
            record["id"],
            signature["key"],
            inputs,
            choice,
            asked.precision or choice.default_precision,
            step,
            states_target=asked.target is not None,
            states_precision=asked.precision is not None,
            top_k=top_k,
        )
        start, inferred = time.monotonic(), None
        self.usage.inference_began()
        try:
            inferred = await self.pool.infer(job, self.deadline(asked.timeout_ms))
        finally:
            self.usage.inference_ended(job.model_id, time.monotonic() - start, inferred)
        return inferred


def service_of(request: Request) -> Service:
    service: Service = request.scope["state"]["service"]
    return service


def signature_of(record: Record, key: str | None) -> Signature:
    signatures: list[Signature] = record["signatures"]
    for signature in signatures:
        if signature["key"] == key or (len(signatures) == 1 and key is None):
            return signature
    keys = [signature["key"] for signature in signatures]
    found = "none was named" if key is None else f"{key[:80]!r} is not among them"
    raise UnknownSignature(f"The model has the signatures {keys}, and {found}: set signature to one.")


def input_types(signature: Signature, given: Collection[str]) -> dict[str, DType]:
    types = {tensor["name"]: DType(tensor["dtype"]) for tensor in signature["inputs"]}
    if types.keys() != set(given) or len(given) != len(types):
        came = [name[:80] for name in list(given)[: len(types) + 8]]
        raise InputMismatch(
            f"The model takes the inputs {list(types)}, but the request has {came}: send each once, by name."
        )
    return types
