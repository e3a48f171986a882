"""The spec of the kernel that picks a detector's boxes."""

from dataclasses import dataclass

from litesplit.engine.runtime.kernels.spec import KernelSpec, Tile, power_of_two


@dataclass(frozen=True, slots=True)
class Suppress(KernelSpec):
    """All rounds of a hard suppression, in one program for each row.

    Takes a score for each of `boxes`, and a row each of their least y and x, greatest y and x, and areas. Gives each
    round's score, then each round's box, and then the scores that the last round saw.
    """

    function = "boxes", "suppress"
    boxes: int
    rounds: int
    iou_threshold: float

    def tiles(self) -> list[Tile]:
        k = min(max(power_of_two(self.boxes), 32), 2048)
        return [Tile(1, 1, k, warps=max(k // 128, 1))]

    def interpreted_tile(self, rows: int) -> Tile:
        return self.tiles()[0]

    def grid(self, tile: Tile, rows: int) -> tuple[int, ...]:
        return (rows,)
