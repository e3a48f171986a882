"""The emulated card as one of litesplit's devices."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch

from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.backends.torch.own_kernels import toolchain
from tests.emulated_card.driver import select_card


@dataclass(eq=False)
class OneTile(toolchain.OwnKernels):
    """Takes the same one of a GPU's candidates for every kernel, counting round them, and times nothing."""

    position: int = 0

    def candidates(self, launch, rows):
        tiles = launch.kernel.tiles()
        return [tiles[self.position % len(tiles)]]


def emulated_device(architecture=90, tile=0):
    """A CPU device whose own kernels run on the card. All such devices have the architecture of the latest."""
    select_card(architecture)
    return Device(torch.device("cpu"), kernels=OneTile(position=tile))


@contextmanager
def launching(card, at_least):
    """Fail unless that many kernels run to their end on the card."""
    before = card.launches.total()
    yield
    assert card.launches.total() - before >= at_least > 0


def serve_the_cpu(monkeypatch):
    """Make every CPU device that litesplit opens with `kernels="triton"` run them on the card."""
    monkeypatch.setattr(toolchain, "unavailable_reason", lambda device: None)
    monkeypatch.setattr(toolchain, "OwnKernels", OneTile)
