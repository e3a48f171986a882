import pytest
import torch

from app.engine.runtime.device import open_device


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
    return open_device("cuda:0")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request):
    return open_device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu")
