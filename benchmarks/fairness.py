"""How long a small request waits while others keep one worker busy: `python -m benchmarks.fairness`."""

import io
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.load import binary_post
from benchmarks.models import PUBLIC, public
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from tests.graphs import accumulator, chain, scaler
from tests.service.client import Client, ok, own_server, refused

Action = Callable[[], object]


def waits(small: Action, large: Sequence[Action]) -> tuple[list[float], float]:
    """The seconds that each small request took while the large ones ran, and the seconds that those took."""
    taken, began = [], time.perf_counter()
    with ThreadPoolExecutor(len(large)) as threads:
        running = [threads.submit(action) for action in large]
        while not all(future.done() for future in running):
            time.sleep(0.2)
            start = time.perf_counter()
            small()
            taken.append(time.perf_counter() - start)
        for future in running:
            future.result()
    return taken, time.perf_counter() - began


def main() -> None:
    print_hardware()
    reaches = Reaches()
    if not (path := public(PUBLIC["MoveNet"])):
        return
    # One worker, so that a small request has no other to go to. The timeout lets every large request finish.
    with own_server(timeout=300) as api:
        run_cases(api, api.upload(path.read_bytes()), reaches)
    reaches.finish()


def run_cases(api: Client, movenet: str, reaches: Reaches) -> None:
    (given,) = ok(api.http.get(f"/models/{movenet}"))["signatures"][0]["inputs"]
    pixels = np.random.default_rng(0).integers(0, 256, (200, *given["shape"][1:])).astype(given["dtype"])
    Image.fromarray(pixels[0].astype(np.uint8)).resize((1920, 1080)).save(photo := io.BytesIO(), "JPEG")

    def images(count: int) -> Action:
        post = binary_post(api.http.base_url, movenet, {given["name"]: pixels[:count]})
        return lambda: api.http.post(post.url, content=post.body, headers=post.headers, timeout=None).raise_for_status()

    def photos(count: int, **fields: str) -> None:
        reply = api.send(movenet, *[photo.getvalue()] * count, **fields)
        refused(reply, 504, "deadline_exceeded") if "timeout_ms" in fields else ok(reply)

    def predictions(count: int) -> None:
        ok(api.http.post(f"/models/{movenet}/predict", files=[("file", photo.getvalue())] * count))

    def upload(content: bytes) -> None:
        api.http.delete(f"/models/{api.upload(content)}").raise_for_status()

    def explain(content: bytes) -> None:
        api.http.get(f"/models/{api.upload(content)}/advice?target=litert-gpu").raise_for_status()

    other, stateful, workers = api.upload(scaler()), api.upload(accumulator()), api.pids()
    step = partial(api.answer, stateful, {"i": [0]}, signature="add", sequence_id="s")
    small, large_model = partial(api.answer, other, {"x": [[1, 2]]}), chain(50_000, ["TANH", "L2_NORMALIZATION"])
    step(sequence_start=True)
    cases: list[tuple[str, str, Action, list[Action]]] = [
        ("Another model", "Three requests of 200 MoveNet images, its first", small, [images(200)] * 3),
        ("One MoveNet image", "Three requests of 50 images", images(1), [images(50)] * 3),
        ("Another model", "Three of 200 photos, on `cpu`", small, [partial(photos, 200, target="cpu")] * 3),
        (
            "A sequence's step",
            "Two of 500 photos that pass their deadline",
            step,
            [partial(photos, 500, timeout_ms="8000")] * 2,
        ),
        ("One photo to `/predict`", "Eight of 50 photos", partial(predictions, 1), [partial(predictions, 50)] * 8),
        ("Another model", "Comparing MoveNet", small, [lambda: ok(api.http.post(f"/models/{movenet}/compare"))]),
        (
            "An upload",
            "Uploading 50,000 nodes, and advice on them",
            partial(upload, scaler(3)),
            [partial(explain, large_model)],
        ),
    ]
    print_table(["Small request", "Behind", "Median, s", "Longest, s", "The large ones, s"])
    for what, behind, action, large in cases:
        taken, seconds = waits(action, large)
        print_row(what, behind, f"{median(taken):.2f}", f"{max(taken):.2f}", f"{seconds:.1f}")
        reaches.add(f"{what}, behind: {behind}", max(taken), "at most", 1, " s")
    reaches.add("Workers replaced", len(set(workers) - set(api.pids())), "at most", 0, "")


if __name__ == "__main__":
    main()
