"""The HTTP application of one process."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from app import __version__
from app.api import errors, schemas
from app.api.catalog import Catalog
from app.api.routes import health, infer, models
from app.api.service import Service
from app.config import Config
from app.workers.link import LocalLink
from app.workers.pool import Pool
from app.workers.seat import Seat

_DESCRIPTION = (
    "Upload an unmodified `.tflite`, see how it splits between a GPU delegate and the CPU, and run it: "
    "delegated partitions through torch, the rest on LiteRT."
)


def create_app(config: Config, seats: Sequence[Seat]) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Service]]:
        pool = Pool([LocalLink(seat) for seat in seats], config.limits)
        try:
            yield {"service": Service(config, pool, Catalog(config, pool))}
        finally:
            pool.close()

    app: FastAPI = FastAPIOffline(
        title="litesplit",
        version=__version__,
        description=_DESCRIPTION,
        lifespan=lifespan,
        responses=errors.DOCUMENTED,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    errors.install(app)
    for routes in infer, models, health:
        app.include_router(routes.router)
    _document_raw_bodies(app)
    return app


def _document_raw_bodies(app: FastAPI) -> None:
    """Routes that read their own bodies, for speed, are unknown to FastAPI's schema."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        request = schemas.InferRequest.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= {**request.pop("$defs"), "InferRequest": request}
        return document

    app.openapi = openapi  # type: ignore[method-assign]
