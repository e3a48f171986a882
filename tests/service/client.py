"""A running server, as the tests talk to it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tools.local_server import local_server, wait_for


def ok(reply):
    assert reply.is_success, reply.text
    return reply.json()


def refused(reply, status, code, *mentioned):
    assert (reply.status_code, reply.json().get("code")) == (status, code), reply.text
    for text in mentioned:
        assert text in reply.json()["detail"]


def at_once(function, arguments):
    arguments = list(arguments)
    with ThreadPoolExecutor(len(arguments)) as threads:
        return list(threads.map(function, arguments))


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Client:
    def __init__(self, server):
        self.server, self.http = server, server.http

    def upload(self, content, **query):
        return ok(self.http.post("/models", content=content, params=query))["id"]

    def infer(self, model_id, inputs, **fields):
        return self.http.post("/infer", json={"model_id": model_id, "inputs": inputs, **fields})

    def answer(self, model_id, inputs, **fields):
        (output,) = ok(self.infer(model_id, inputs, **fields))["outputs"].values()
        return output["data"]

    def send(self, model_id, *contents, field="file", **fields):
        files = [(field, ("mon été 1.bin", content)) for content in contents]
        return self.http.post("/infer", data={"model_id": model_id, **fields}, files=files)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"litesplit_{name}" and labels.items() <= s.labels.items())

    def pids(self, role="inference"):
        return [worker["pid"] for worker in ok(self.http.get("/workers")) if worker["role"] == role]


@contextmanager
def own_server(*flags, headers=None, environment=(), **settings):
    settings = {"workers": 1, "decoders": 1, "http_workers": 1, "target": "torch"} | settings
    environment = dict(environment) | {f"LITESPLIT_{name.upper()}": value for name, value in settings.items()}
    with local_server("--device", "cpu", *flags, environment=environment, headers=headers or {}) as server:
        yield Client(server)


@contextmanager
def cluster_server(cluster, bucket, prefix, expected_workers, **settings):
    settings = {"ray_address": cluster.address, "store": f"s3://models/{prefix}", "workers": ""} | settings
    with own_server(environment=cluster.environment | bucket.environment, **settings) as api:
        wait_for(lambda: len(list(filter(None, api.pids()))) == expected_workers)
        yield api
