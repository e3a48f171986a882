"""Starts a server of its own, uploads the example model, prints its split, and runs it."""

import numpy as np

from examples.model import demo_model
from tools.local_server import local_server


def main() -> None:
    with local_server("--workers", 1, "--target", "torch") as server:
        http = server.http
        model = http.post("/models", params={"name": "demo"}, content=demo_model()).raise_for_status().json()
        print(f"Uploaded demo ({model['size_bytes']} bytes). A phone's GPU would take:")
        report = http.get("/models/demo/partitions", params={"target": "litert-gpu"}).raise_for_status().json()
        for node in report["subgraphs"][0]["nodes"]:
            print(f"  {node['index']} {node['op']:<17} {'GPU' if node['delegated'] else 'CPU'}  {node['reason'] or ''}")
        first = http.get("/models/demo/advice", params={"target": "litert-gpu"}).raise_for_status().json()["advice"][0]
        print(first["message"], first["remedy"])

        images = np.random.default_rng(0).random((2, 32, 32, 3)).tolist()
        reply = http.post("/infer", json={"model_id": "demo", "inputs": {"image": images}}).raise_for_status().json()
        (ran,) = reply["execution"]["partitions"]
        print(f"This server ran {ran['nodes']} nodes on {ran['backend']} ({ran['device']}), for two images:")
        print(np.round(reply["outputs"]["scores"]["data"], 3))


if __name__ == "__main__":
    main()
