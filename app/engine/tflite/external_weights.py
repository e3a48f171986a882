"""Models that keep their weights in other files, which they name."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from litesplit.config import Limits
from litesplit.engine.tflite.archives import FileSource, bundled_files
from litesplit.engine.tflite.graph import ExternalBuffer, Tensor
from litesplit.engine.tflite.reader import names_external_buffers, read_model
from litesplit.engine.tflite.writer import write_model
from litesplit.errors import InvalidModel


def read_model_file(path: Path, limits: Limits) -> bytes:
    """The bytes of the model at `path`, with its weights inside. As in LiteRT, their paths start at its folder."""

    def beside(name: str) -> bytes | None:
        return file.read_bytes() if "\0" not in name and (file := path.parent / name).is_file() else None

    try:
        return _member_at(path, limits) or with_weights_inside(path.read_bytes(), beside, limits)
    except OSError as error:
        raise InvalidModel(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _member_at(path: Path, limits: Limits) -> bytes | None:
    """The model that a path such as `face.task/face_detector.tflite` leads to, if it leads into a file."""
    if not (bundle := next((parent for parent in path.parents if parent.is_file()), None)):
        return None
    return unpacked(bundle.read_bytes(), limits).get(path.relative_to(bundle).as_posix())


def unpacked(content: bytes, limits: Limits) -> dict[str, bytes]:
    """`bundled_files`, with the weights that lie beside a model inside it."""
    return bundled_files(content, limits, lambda model, source: with_weights_inside(model, source, limits))


def with_weights_inside(content: bytes, source: FileSource, limits: Limits) -> bytes:
    """A model that needs no other file. Weights whose file `source` lacks stay outside, and so cannot run."""
    if not names_external_buffers(content):
        return content
    model = read_model(content, limits)
    buffers = {each.id: each for each in model.external_buffers}
    groups = model.external_buffer_groups
    file = cache(source)

    @cache
    def data(buffer: ExternalBuffer) -> memoryview | None:
        if buffer.group >= len(groups) or (whole := file(groups[buffer.group])) is None:
            return None
        if (end := buffer.offset + buffer.length) > len(whole):
            raise InvalidModel(
                f"The model's weights reach byte {end:,} of {groups[buffer.group][-120:]!r}, which has {len(whole):,}: "
                "it is cut short or belongs to another model, so download both again."
            )
        return memoryview(whole)[buffer.offset : end]

    def inside(tensor: Tensor) -> Tensor:
        buffer = buffers.get(tensor.external_buffer) if tensor.is_external else None
        found = data(buffer) if buffer else None
        return tensor if found is None else replace(tensor, data=found, external_buffer=0)

    graphs = tuple(replace(graph, tensors=tuple(map(inside, graph.tensors))) for graph in model.graphs)
    if all(new.tensors == old.tensors for new, old in zip(graphs, model.graphs, strict=True)):
        return content
    if not any(tensor.is_external for graph in graphs for tensor in graph.tensors):
        model = replace(model, external_buffers=(), external_buffer_groups=())
    return write_model(replace(model, graphs=graphs))
