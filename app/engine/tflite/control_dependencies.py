"""The metadata entry in which a converter lists the nodes that must run before others."""

from collections.abc import Iterator, Sequence

from litesplit.engine.tflite.graph import TfliteModel

CONTROL_METADATA = "model_control_dependencies"
_VERSION = 1


def stated_edges(model: TfliteModel) -> list[list[tuple[int, int]]] | None:
    """For each subgraph, its (earlier, later) pairs of node origins. None if the entry is absent or malformed."""
    data, subgraphs = model.metadata.get(CONTROL_METADATA), len(model.graphs)
    if not data or data[-1] & 0x80:
        return None
    numbers = _varints(data)

    def node() -> int:
        zigzag = next(numbers)
        return (zigzag >> 1) ^ -(zigzag & 1)

    try:
        if (next(numbers), next(numbers)) != (_VERSION, subgraphs):
            return None
        edges = [[(node(), node()) for _ in range(next(numbers))] for _ in range(subgraphs)]
    except StopIteration:
        return None
    return edges if next(numbers, None) is None else None


def encode_edges(subgraphs: Sequence[Sequence[tuple[int, int]]]) -> memoryview:
    numbers = [_VERSION, len(subgraphs)]
    for edges in subgraphs:
        numbers += (len(edges), *(2 * node if node >= 0 else -2 * node - 1 for edge in edges for node in edge))
    encoded = bytearray()
    for number in numbers:
        while number >= 0x80:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return memoryview(bytes(encoded))


def _varints(data: memoryview) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 0x7F) << shift, min(shift + 7, 64)
        if byte < 0x80:
            yield value
            value = shift = 0
