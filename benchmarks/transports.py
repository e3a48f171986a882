"""gRPC beside binary HTTP, both driven by NVIDIA's perf_analyzer, on the PATH: `python -m benchmarks.transports`."""

import re
import subprocess
from statistics import median

import psutil

from benchmarks.models import PUBLIC, public
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from tests.service.client import Client
from tools.local_server import local_server

# With the clients. hello_world computes next to nothing, and so shows the transports alone.
CASES = [("BlazeFace", PUBLIC["BlazeFace"], 8), ("`hello_world`", "hello_world_f32", 32)]
ROUNDS, REACH = 7, 0.8


def measured(api: Client, model: str, clients: int, protocol: str, *flags: str) -> tuple[float, float]:
    """Requests a second, and the microseconds of CPU that the server's HTTP process spends on one."""
    address = api.server.grpc_address if protocol == "grpc" else f"127.0.0.1:{api.server.port}"
    command = ["perf_analyzer", "-m", model, "-i", protocol, "-u", address, f"--concurrency-range={clients}", *flags]
    process = psutil.Process(api.server.process.pid)
    requests, seconds = api.metric("inferences_total", outcome="success"), sum(process.cpu_times()[:2])
    # Three windows of half a second, however much they differ.
    report = subprocess.check_output([*command, "-p", "500", "-s", "999"], text=True)
    seconds = sum(process.cpu_times()[:2]) - seconds
    requests = api.metric("inferences_total", outcome="success") - requests
    assert not api.metric("inferences_total", outcome="failure"), api.server.log
    return float(re.findall(r"throughput: (\S+) infer/sec", report)[0]), 1e6 * seconds / requests


def main() -> None:
    print_hardware()
    reaches, ways = Reaches(), [("http",), ("grpc",), ("grpc", "--streaming")]
    print_table(
        ["Requests a second (CPU for each)", "Clients", "Binary HTTP", "gRPC", "gRPC streams", "gRPC over HTTP"]
    )
    with local_server("--device", "cpu", "--http-workers", 1, "--grpc-port", 0) as server:
        api = Client(server)
        for what, stem, clients in CASES:
            if path := public(stem):
                model = api.upload(path.read_bytes())
                # They take turns, so that a busy spell of the machine slows them alike. The first round warms up.
                rounds = [[measured(api, model, clients, *way) for way in ways] for _ in range(ROUNDS + 1)][1:]
                medians = [list(map(median, zip(*figures, strict=True))) for figures in zip(*rounds, strict=True)]
                ratio = medians[1][0] / medians[0][0]
                print_row(what, clients, *(f"{rate:,.0f} ({cpu:.0f} µs)" for rate, cpu in medians), f"{ratio:.2f}")
                reaches.add(f"{what}, gRPC over binary HTTP", ratio, "at least", REACH)
    reaches.finish()


if __name__ == "__main__":
    main()
