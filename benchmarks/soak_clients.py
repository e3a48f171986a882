"""The soak benchmark's two transports, which give their replies in one form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import grpc
import httpx
import numpy as np
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from litesplit.api.codec.tensors import encode_output
from litesplit.api.grpc.calls import STATUS_CODES
from litesplit.api.http.errors import STATUSES
from litesplit.engine.tflite.dtypes import Array
from tools.local_server import Server

_STATUS_OF_CODE = {error.code: status for error, status in STATUSES.items() if status != 500}
_PARAMETER_FIELDS = {str: "string_param", bool: "bool_param"}
_SECONDS = 90
CUT_OFF = "a connection that ended with its HTTP process"


class Answer(NamedTuple):
    model_id: str
    outputs: Mapping[str, Array]


class Refusal(NamedTuple):
    code: str
    # Whether the code is one of the manual's, other than a bug's, and came with its own status.
    is_documented: bool


class OverHttp:
    def __init__(self, server: Server) -> None:
        self.http = httpx.Client(base_url=server.http.base_url, trust_env=False, timeout=_SECONDS)

    def send(self, method: str, path: str, **content: Any) -> Any:
        """The reply's JSON, or a `Refusal`."""
        try:
            reply = self.http.request(method, path, **content)
        except (httpx.NetworkError, httpx.RemoteProtocolError):
            return Refusal(CUT_OFF, is_documented=True)
        if reply.is_success:
            return reply.json()
        return Refusal(code := reply.json()["code"], _STATUS_OF_CODE.get(code) == reply.status_code)

    def infer(self, model: str, inputs: Mapping[str, Array], **fields: Any) -> Answer | Refusal:
        encoded = {name: encode_output(name, array, "b64") for name, array in inputs.items()}
        body = self.send("POST", "/infer", json={"model_id": model, "inputs": encoded, **fields})
        if isinstance(body, Refusal):
            return body
        return Answer(body["model_id"], {name: np.array(output["data"]) for name, output in body["outputs"].items()})

    def predict(self, model: str, contents: Sequence[bytes], **fields: Any) -> list[dict[str, Any]] | Refusal:
        files = [("file", ("picture", content)) for content in contents]
        body = self.send("POST", f"/models/{model}/predict", data=fields, files=files)
        return body if isinstance(body, Refusal) else body["results"]

    def close(self) -> None:
        self.http.close()


class OverGrpc:
    """Uses the stub, since `tritonclient`'s own errors leave out the trailer that has the code."""

    def __init__(self, server: Server) -> None:
        self.channel = grpc.insecure_channel(server.grpc_address)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)

    def infer(self, model: str, inputs: Mapping[str, Array], **fields: Any) -> Answer | Refusal:
        request = service_pb2.ModelInferRequest(
            model_name=model,
            inputs=[{"name": n, "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape} for n, x in inputs.items()],
            raw_input_contents=[array.tobytes() for array in inputs.values()],
            parameters={name: {_PARAMETER_FIELDS[type(value)]: value} for name, value in fields.items()},
        )
        try:
            response = self.stub.ModelInfer(request, timeout=_SECONDS)
        except grpc.RpcError as error:
            code = dict(error.trailing_metadata() or ()).get("litesplit-code", error.code().name)
            if code == grpc.StatusCode.UNAVAILABLE.name:
                return Refusal(CUT_OFF, is_documented=True)
            return Refusal(code, STATUS_CODES.get(_STATUS_OF_CODE.get(code, 0)) == error.code())
        outputs = {output.name: InferResult(response).as_numpy(output.name) for output in response.outputs}
        return Answer(response.parameters["model_id"].string_param, outputs)

    def close(self) -> None:
        self.channel.close()
