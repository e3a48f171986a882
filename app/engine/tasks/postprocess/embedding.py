"""Embedding: one vector for each input."""

from litesplit.engine.tasks.ports import Port, Ports
from litesplit.engine.tasks.postprocess.postprocessor import Fields, Outputs, Postprocessor, numbers
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Settings, Task

_FEATURES = "L2_NORMALIZATION", "MEAN", "AVERAGE_POOL_2D"


def match(ports: Ports, _: Port | None) -> Postprocessor | None:
    vectors = [
        port for port in ports.outputs if port.vector_length and (len(port.shape) < 3 or len(ports.outputs) == 1)
    ]
    if not vectors:
        return None
    port = next((each for each in vectors if not each.metadata.axis_labels), vectors[0])

    def read(outputs: Outputs, _: Placement, __: Settings) -> Fields:
        rows = outputs[port.name].astype(float).reshape(-1, port.vector_length)
        # JSON has no infinity, and that less itself is NaN.
        numbers(rows - rows, "values")
        return {"embedding": rows.mean(0).tolist()}

    # A classifier's metadata has labels, so one without them describes an embedder, if there is no other output.
    is_described = bool(ports.metadata.tensors) and len(ports.outputs) == 1 and not port.metadata.axis_labels
    is_pooled = len(vectors) == len(ports.outputs) and all(each.op in _FEATURES for each in vectors)
    is_sure = (is_pooled or (is_described and not port.is_probability)) and port.vector_length > 1
    return Postprocessor(Task.EMBEDDING, read, is_sure=is_sure)
