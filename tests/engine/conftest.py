import pytest
import torch

from litesplit.engine.options import Kernels
from litesplit.engine.runtime.backends.torch.device import open_device
from litesplit.engine.runtime.backends.torch.own_kernels.toolchain import unavailable_reason
from tests.engine.stand_ins import replaying


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="torch sees no NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def vmap_without_its_fallback():
    """Otherwise a kernel with no batching rule would quietly loop over the rows."""
    torch._C._functorch._set_vmap_fallback_enabled(False)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def gpu():
    """With torch's kernels alone, which define what ours must give."""
    return open_device("cuda:0", kernels=Kernels.TORCH)


@pytest.fixture
def on_card(card):
    """A CPU device whose own kernels run on the emulated card."""
    return open_device("cpu", kernels=Kernels.TRITON)


@pytest.fixture
def gpu_with_kernels():
    if reason := unavailable_reason(torch.device("cuda:0")):
        pytest.skip(reason)
    return open_device("cuda:0", kernels=Kernels.TRITON)


@pytest.fixture(params=["on_card", pytest.param("gpu_with_kernels", marks=pytest.mark.cuda)])
def with_kernels(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request):
    return open_device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def capturing(request):
    return replaying() if request.param == "stand-in" else request.getfixturevalue("gpu")
