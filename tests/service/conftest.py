import os

import pytest

from tests.service.client import Client
from tools.local_cluster import local_bucket
from tools.local_server import local_server

# Whatever a test or its server makes of the keys, no cloud's metadata address is asked for them.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def shared_server():
    with local_server("--device", "cpu", "--target", "torch", "--workers", 2, "--grpc-port", 0) as server:
        yield server


@pytest.fixture
def api(shared_server):
    return Client(shared_server)


@pytest.fixture(scope="session")
def bucket():
    with local_bucket() as bucket:
        yield bucket
