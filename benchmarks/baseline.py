"""What one would write in an hour: one uvicorn process with FastAPI and a LiteRT interpreter."""

import socket
import sys
from typing import Any

import numpy as np
import uvicorn
from ai_edge_litert.interpreter import Interpreter
from fastapi import FastAPI, Request, Response


def main(path: str) -> None:
    app, interpreter = FastAPI(), Interpreter(path)
    interpreter.allocate_tensors()
    (given,), outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def run(array: Any) -> list[Any]:
        interpreter.set_tensor(given["index"], array.reshape(given["shape"]))
        interpreter.invoke()
        return [interpreter.get_tensor(output["index"]) for output in outputs]

    @app.post("/raw")
    async def raw(request: Request) -> Response:
        return Response(b"".join(array.tobytes() for array in run(np.frombuffer(await request.body(), given["dtype"]))))

    @app.post("/json")
    async def lists(body: dict[str, Any]):
        return {"outputs": [array.tolist() for array in run(np.array(body["input"], given["dtype"]))]}

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, access_log=False, log_level="warning")).run([listener])


if __name__ == "__main__":
    main(sys.argv[1])
