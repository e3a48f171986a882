"""What a request costs through a Ray actor, beside a local worker: `python -m benchmarks.cluster`. Needs wrk."""

import numpy as np
import psutil

from benchmarks.load import Post, binary_outputs, binary_post, rates
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from tests.graphs import scaler
from tests.service.client import Client, cluster_server, own_server
from tools.local_cluster import local_bucket, local_cluster

# Each is sent, and comes back, as float32.
SHAPES = {"8 bytes": (1, 2), "200 kB": (1, 128, 128, 3), "600 kB": (1, 224, 224, 3)}


def doubling(api: Client, shape: tuple[int, ...]) -> Post:
    x = np.ones(shape, np.float32)
    post = binary_post(api.http.base_url, api.upload(scaler(shape=shape)), {"x": x})
    assert binary_outputs(post.send()) == (2 * x).tobytes()
    return post


def http_process_ms(api: Client, post: Post) -> float:
    """CPU time per request under load, which is what limits one HTTP process."""
    process, served = psutil.Process(api.server.process.pid), api.metric("samples_total")
    before = sum(process.cpu_times()[:2])
    post.per_second(8, 3)
    return 1000 * (sum(process.cpu_times()[:2]) - before) / (api.metric("samples_total") - served)


def main() -> None:
    print_hardware()
    reaches = Reaches()
    with (
        local_bucket() as bucket,
        local_cluster(1) as cluster,
        own_server(target="cpu") as local,
        cluster_server(cluster, bucket, "benchmark", 1, target="cpu") as remote,
    ):
        print_table(["Each way", "Local, ms", "Ray, ms", "HTTP process's CPU, local, ms", "The same on Ray, ms"])
        for size, shape in SHAPES.items():
            posts = [doubling(api, shape) for api in (local, remote)]
            near, far = (1000 / rate for rate in rates(posts, clients=1))
            print_row(size, *(f"{ms:.2f}" for ms in (near, far, *map(http_process_ms, (local, remote), posts))))
            reaches.add(f"What Ray adds to a request of {size} each way", far - near, "at most", 2, " ms")
    reaches.finish()


if __name__ == "__main__":
    main()
