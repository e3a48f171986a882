import os
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings

from litesplit.engine.mobile.verify.accelerator.process import Accelerator
from litesplit.errors import NoVulkan
from tests.model_use import ModelUse

# This process compiles its kernels, for a GPU or for the emulated card. Only its children may interpret them.
os.environ.pop("TRITON_INTERPRET", None)
pytest.register_assert_rewrite("tests.emulated_card.device", "tests.engine.harness", "tests.engine.kernels.harness")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-models", action="store_true", help="fail if a test model is there and goes unused")


def pytest_configure(config):
    if config.getoption("--require-models") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(ModelUse())


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("vulkan") and "vulkan" not in item.fixturenames:
            item.fixturenames.insert(0, "vulkan")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """No test meets the timings of another, or leaves any in the user's cache folder."""
    monkeypatch.setenv("LITESPLIT_CACHE", str(tmp_path_factory.getbasetemp() / "caches" / uuid4().hex))


@pytest.fixture(scope="session")
def vulkan():
    """LiteRT's GPU accelerator in a child process. Without a driver the test skips, or in CI fails."""
    with Accelerator() as accelerator:
        try:
            accelerator.find_driver()
        except NoVulkan as error:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))
        yield accelerator


@pytest.fixture
def card(monkeypatch):
    """The emulated card, as sm_90. It runs our kernels wherever this process asks for them on the CPU."""
    from tests.emulated_card import device, driver

    if reason := driver.unavailable_reason():
        pytest.skip(reason)
    device.serve_the_cpu(monkeypatch)
    return driver.select_card(90)


@pytest.fixture
def interpreting_children(card, monkeypatch):
    """Child processes run our kernels in Triton's interpreter, while this one keeps the card."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
