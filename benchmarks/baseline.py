"""One process of a well-tuned plain server: FastAPI on uvloop and httptools, orjson, and a one-thread interpreter."""

import gc
import socket
import sys
from typing import Any

import numpy as np
import orjson
import uvicorn
from ai_edge_litert.interpreter import Interpreter
from fastapi import FastAPI, Request, Response

from litesplit.system.heap import keep_freed_memory


def main(path: str) -> None:
    app, interpreter = FastAPI(openapi_url=None), Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    (given,), outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def run(array: Any) -> list[Any]:
        interpreter.set_tensor(given["index"], array.reshape(given["shape"]))
        interpreter.invoke()
        return [interpreter.get_tensor(output["index"]) for output in outputs]

    @app.post("/raw")
    async def raw(request: Request) -> Response:
        return Response(b"".join(run(np.frombuffer(await request.body(), given["dtype"]))))

    @app.post("/json")
    async def lists(request: Request) -> Response:
        arrays = run(np.array(orjson.loads(await request.body())["input"], given["dtype"]))
        content = orjson.dumps({"outputs": arrays}, option=orjson.OPT_SERIALIZE_NUMPY)
        return Response(content, media_type="application/json")

    # litesplit does all three, so none may count in its favour.
    keep_freed_memory()
    gc.freeze()
    gc.set_threshold(100_000)
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    config = uvicorn.Config(
        app, loop="uvloop", http="httptools", access_log=False, log_level="warning", proxy_headers=False
    )
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main(sys.argv[1])
