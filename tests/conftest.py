import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from litesplit.engine.accelerator.process import Accelerator
from litesplit.errors import NoVulkan
from tests.model_use import ModelUse

# Triton reads this as it is imported, which torch's compiler may do at any time.
if not Path("/dev/nvidiactl").exists() and not Path("/dev/dxg").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")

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


@pytest.fixture(scope="session")
def vulkan():
    """LiteRT's GPU accelerator in a child process. Without a driver the test skips, or in CI fails."""
    with Accelerator() as accelerator:
        try:
            accelerator.find_driver()
        except NoVulkan as error:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))
        yield accelerator
