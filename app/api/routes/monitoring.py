"""Health checks, the list of workers, and metrics for Prometheus."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from litesplit.api.codec.schemas.common import Health, Worker
from litesplit.api.http.replying import json_response
from litesplit.api.http.requests.state import service_of
from litesplit.api.service.usage import Totals
from litesplit.workers.ipc.messages import Status

router = APIRouter(tags=["health"])


@router.get("/healthz", response_model=Health, summary="Whether the process lives")
async def live() -> Response:
    return json_response({"status": "ok"})


@router.get("/readyz", response_model=Health, summary="Whether a worker can take work")
async def ready(request: Request) -> Response:
    service_of(request).check_ready()
    return json_response({"status": "ok"})


@router.get("/workers", response_model=list[Worker], summary="The worker processes and their models")
async def workers(request: Request) -> Response:
    return json_response([status._asdict() for status in service_of(request).pool.workers])


@dataclass(eq=False)
class _Snapshot(Collector):
    totals: Totals
    workers: list[Status]

    def collect(self) -> Iterator[Metric]:
        return chain(self._requests(), self._inference(), self._workers())

    def _requests(self) -> Iterator[Metric]:
        labels = "method", "route", "status"
        count = CounterMetricFamily("litesplit_requests", "HTTP requests.", labels=labels)
        latency = HistogramMetricFamily("litesplit_request_seconds", "From arrival to reply.", labels=labels)
        for values, histogram in self.totals.requests:
            count.add_metric(values, histogram.buckets[-1][1])
            latency.add_metric(values, *histogram)
        yield from (count, latency)

    def _inference(self) -> Iterator[Metric]:
        totals = self.totals
        yield GaugeMetricFamily("litesplit_queue_depth", "Inferences that wait or run.", totals.waiting)
        yield HistogramMetricFamily("litesplit_queue_seconds", "The wait for a worker.", *totals.queue_seconds)
        yield HistogramMetricFamily("litesplit_batch_size", "Samples in each run of a model.", *totals.batch_size)
        outcomes = CounterMetricFamily("litesplit_inferences", "Requests to a model.", labels=("model", "outcome"))
        samples = CounterMetricFamily("litesplit_samples", "Samples that a model has run.", labels=("model",))
        fallbacks = CounterMetricFamily(
            "litesplit_fallbacks", "Replies in which a partition did not run as planned.", labels=("model",)
        )
        for model_id, use in totals.models.items():
            outcomes.add_metric((model_id, "success"), use.successes)
            outcomes.add_metric((model_id, "failure"), use.failures)
            samples.add_metric((model_id,), use.samples)
            fallbacks.add_metric((model_id,), use.fallbacks)
        yield from (outcomes, samples, fallbacks)

    def _workers(self) -> Iterator[Metric]:
        for family, field, meaning in (
            (CounterMetricFamily, "restarts", "How often the process was replaced."),
            (GaugeMetricFamily, "memory_bytes", "Resident memory."),
            (GaugeMetricFamily, "gpu_memory_bytes", "What torch holds on the GPU."),
            (CounterMetricFamily, "dropped_kernels", "litesplit's own kernels that failed or differed from torch's."),
        ):
            metric = family(f"litesplit_worker_{field}", meaning, labels=("worker",))
            for worker in self.workers:
                metric.add_metric((worker.name,), getattr(worker, field))
            yield metric


@router.get("/metrics", response_class=Response, summary="Metrics in Prometheus's text format")
async def metrics(request: Request) -> Response:
    service = service_of(request)
    await service.usage.forget_deleted(lambda: service.catalog.call_store(service.catalog.store.ids))
    snapshot = _Snapshot(service.usage.totals(), service.pool.workers)
    return Response(generate_latest(snapshot), media_type=CONTENT_TYPE_LATEST)
