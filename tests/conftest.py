import os
from pathlib import Path

from hypothesis import HealthCheck, settings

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
