"""The HTTP application of one process."""

import gc
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from litesplit import __version__
from litesplit.api.http import errors, openapi
from litesplit.api.http.buffers import Buffers
from litesplit.api.http.middleware import RequestMiddleware
from litesplit.api.http.replying import DirectRoute
from litesplit.api.routes import inference, models, monitoring, page, v2, v2_infer
from litesplit.api.service.counters import Counters
from litesplit.api.service.service import Service
from litesplit.config import Config
from litesplit.system.asyncio_tasks import start_task
from litesplit.workers.ipc.supervision import WorkerSpec
from litesplit.workers.pool.link import LocalLink
from litesplit.workers.pool.routing import Pool

# Garbage is collected rarely: requests leave few cycles, and one JSON image is tens of thousands of lists.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def create_app(config: Config, specs: Sequence[WorkerSpec], counters: Counters) -> RequestMiddleware:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        pool = Pool([LocalLink(spec) for spec in specs], config.limits)
        membership = None
        if config.ray_address:
            from litesplit.workers.cluster.membership import Membership

            membership = start_task(Membership(config, pool).follow(), "Following the Ray cluster")
        # Else each full collection, which a large JSON body sets off many times, would walk through all our imports.
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        try:
            service = Service(config, pool, counters)
            yield {"service": service, "buffers": Buffers(config.limits), "timeout": config.timeout}
        finally:
            if membership:
                membership.cancel()
            pool.close()

    app: FastAPI = FastAPIOffline(
        title="litesplit",
        version=__version__,
        description=openapi.DESCRIPTION,
        lifespan=lifespan,
        responses=errors.ERROR_RESPONSES,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    errors.install(app)
    direct = [x for x in (*inference.direct_router.routes, *v2_infer.router.routes) if isinstance(x, DirectRoute)]
    # The application still documents them, and answers other methods and spellings of their paths.
    app.router.routes[:0] = direct
    for router in inference.router, models.router, models.names_router, monitoring.router, v2.router, page.router:
        app.include_router(router)
    openapi.install(app, has_keys=bool(config.api_keys))
    return RequestMiddleware(app, config, direct)
