"""Running an executable on torch tensors, which reach the host only for a partition on LiteRT."""

from collections.abc import Mapping, Sequence

import torch

from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.backends.batch import Batch, leaves
from litesplit.engine.runtime.backends.executable import Executable, Segment, complete, with_note
from litesplit.engine.runtime.backends.torch.segment import TORCH_ERRORS, TorchSegment
from litesplit.engine.runtime.ops.torch_dtypes import TORCH_DTYPES, UNSIGNED, bounds, to_numpy, to_torch
from litesplit.engine.tensors.samples import cannot_hold, check_stackable, converted
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import Graph, Signature, Tensor, TfliteModel
from litesplit.errors import InputMismatch

# Tensors by their index in the graph, each with a leading axis of rows.
Values = dict[int, torch.Tensor]
_UNSIGNED = {DType.UINT16: torch.uint16, DType.UINT32: torch.uint32, DType.UINT64: torch.uint64}


def device_input(name: str, given: object, tensor: Tensor, device: torch.device) -> torch.Tensor:
    """The input on the device, in the type that it is computed in. Only floats may be rounded."""
    if not isinstance(given, torch.Tensor):
        return _on_device(tensor, [converted(name, given, tensor)[None]], device)[0]
    if tensor.dtype not in TORCH_DTYPES or (given.is_complex() and not TORCH_DTYPES[tensor.dtype].is_complex):
        raise cannot_hold(name, given.dtype, tensor)
    result = given.to(device, TORCH_DTYPES[tensor.dtype])
    if given.dtype is not _UNSIGNED.get(tensor.dtype, result.dtype) and tensor.dtype.numpy.kind in "iub":
        changed = (result.to(given.dtype) != given.to(device)) | ((result < 0) != (given.to(device).double() < 0))
        if tensor.dtype in UNSIGNED:
            changed |= result != result.clamp(*bounds(tensor.dtype))
        if changed.any():
            raise cannot_hold(name, given.dtype, tensor)
    return result


def as_output(tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
    """The tensor in the type that the file declares."""
    return tensor.to(_UNSIGNED.get(dtype, tensor.dtype))


def device_outputs(
    model: TfliteModel, signature: Signature, outputs: Mapping[str, Array], device: torch.device
) -> dict[str, torch.Tensor]:
    graph = model.graphs[signature.subgraph]
    return {
        name: as_output(_on_device(graph.tensors[index], [outputs[name][None]], device)[0], graph.tensors[index].dtype)
        for name, index in signature.outputs.items()
    }


def run_on_device(
    executable: Executable, signature: Signature, inputs: Mapping[str, torch.Tensor], rows: int, device: torch.device
) -> tuple[dict[str, torch.Tensor], list[PartitionRun]]:
    """Run from the model's initial state. Inputs and outputs have a leading axis of `rows`."""
    graph = executable.graph
    partitions = []
    values = {signature.inputs[name]: tensor for name, tensor in inputs.items()}

    def add(index: int, array: Array) -> None:
        values[index] = _on_device(graph.tensors[index], [array[None]], device).expand(rows, *array.shape)

    for slot in executable.slots:
        add(slot.before, executable.initial_state()[slot.key])
    for segment, last_uses in zip(executable.segments, executable.last_uses, strict=True):
        partitions.append(_run_segment(segment, graph, values, rows, device))
        for index in last_uses:
            values.pop(index, None)
    outputs = {}
    for name, index in signature.outputs.items():
        if index not in values:
            add(index, executable.uncomputed_output(index))
        # It may be a view of an input, of a weight or of another output.
        outputs[name] = as_output(values[index], graph.tensors[index].dtype).clone(
            memory_format=torch.contiguous_format
        )
    return outputs, with_note(partitions, executable.note)


def _run_segment(segment: Segment, graph: Graph, values: Values, rows: int, device: torch.device) -> PartitionRun:
    piece = segment.piece
    failure = None
    if isinstance(segment, TorchSegment):
        try:
            results, ran = segment.call([values[index] for index in piece.inputs], rows)
            values.update(zip(piece.outputs, results, strict=True))
            return ran
        except torch.OutOfMemoryError:
            raise
        except TORCH_ERRORS as error:
            # Run again from the host below, where LiteRT's fallback names the node that the inputs do not fit.
            failure = error
    arrays = {i: to_numpy(values[i].detach().cpu(), graph.tensors[i].dtype) for i in piece.inputs if i in values}
    complete(segment.run([batch := Batch(dict(arrays), rows)]))
    parts = leaves([batch])
    if first_error := next(filter(None, (part.error for part in parts)), None):
        raise first_error
    ran = next((part.ran[0] for part in parts if part.ran[0].note), parts[0].ran[0])
    if failure and ran.backend == "torch":
        raise failure
    if torch.is_grad_enabled() and any(values[index].requires_grad for index in arrays):
        raise InputMismatch(
            f"No gradient passes through {piece.nodes[0]}, which runs on LiteRT: detach the inputs, or use no_grad."
        )
    for index in parts[0].values.keys() - (arrays.keys() - set(piece.outputs)):
        values[index] = _on_device(graph.tensors[index], [part.values[index] for part in parts], device)
    return ran


def _on_device(tensor: Tensor, arrays: Sequence[Array], device: torch.device) -> torch.Tensor:
    """A copy of the arrays, joined along their leading axis."""
    if tensor.dtype not in TORCH_DTYPES:
        raise InputMismatch(f"torch holds no {tensor.dtype} tensors, such as {tensor.name!r}: give NumPy arrays.")
    check_stackable(tensor.name, [array.shape[1:] for array in arrays])
    return torch.cat([to_torch(array) for array in arrays]).to(device)
