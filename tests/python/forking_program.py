"""A program that runs models on several threads and then forks. It prints each case in which the child answered."""

import multiprocessing
import sys
import threading

import numpy as np
import torch

import litesplit
from litesplit.engine.tflite.builder import GraphBuilder
from tests.graphs import accumulator, noisy_lookup, packed

# Large enough that torch and XNNPACK both share it out among their threads.
X = np.random.default_rng(0).random((1, 96, 96, 16), np.float32)


def convolution():
    net = GraphBuilder()
    weights, bias = net.constant(np.full((16, 3, 3, 16), 0.004)), net.constant(np.zeros(16))
    x = net.op("CONV_2D", net.input(X.shape), weights, bias, stride_h=1, stride_w=1)
    # XNNPACK leaves a computed filter to LiteRT's own kernel, whose threads are another pool.
    window = dict.fromkeys(["stride_h", "stride_w", "filter_height", "filter_width"], 32)
    pooled = net.op("AVERAGE_POOL_2D", x, shape=(1, 3, 3, 16), **window)
    x = net.op("DEPTHWISE_CONV_2D", x, pooled, bias, stride_h=1, stride_w=1, depth_multiplier=1)
    return packed(net.graph(net.op("TANH", x, name="y")))


def in_child(case, work):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    if child.exitcode != 0:
        child.kill()
        sys.exit(f"{case}: the child {'hangs' if child.exitcode is None else 'failed'}")
    print(case, flush=True)


def same_in_child(case, run):
    wanted = run()
    in_child(case, lambda: np.testing.assert_allclose(run(), wanted, atol=1e-5))
    np.testing.assert_allclose(run(), wanted, atol=1e-5)


def loaded(target):
    return litesplit.load(convolution(), target, device="cpu", threads=2, strict=True)


def invoked(interpreter):
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def while_a_thread_runs(model):
    started, may_end = threading.Event(), threading.Event()

    class SlowInput:
        def __array__(self, dtype=None, copy=None):
            started.set()
            may_end.wait()
            return X

    thread = threading.Thread(target=lambda: model.run(SlowInput()), daemon=True)
    thread.start()
    assert started.wait(60)
    in_child("while a thread runs", lambda: model.run(X))
    may_end.set()
    thread.join()


def sequences():
    totals = litesplit.load(accumulator(), "torch", device="cpu").sequence()
    totals.run([0], "add")
    in_child("a sequence", lambda: np.testing.assert_equal(totals.run([1], "add")["total"], [103]))
    noise = litesplit.load(noisy_lookup(), "torch", device="cpu", threads=2).sequence()
    for _ in range(2):
        noise.run([0])
    in_child("a random sequence", lambda: np.testing.assert_raises_regex(litesplit.Error, "fork", noise.run, [0]))


def main():
    torch.set_num_threads(2)
    same_in_child("a new model", lambda: loaded("torch").run(X)["y"])
    for target in "torch", "cpu", "auto":
        model = loaded(target)
        same_in_child(target, lambda model=model: model.run(X)["y"])
    module = loaded("torch").module()
    same_in_child("a module", lambda: module(torch.from_numpy(X))["y"])
    for target in "torch", "cpu":
        interpreter = litesplit.Interpreter(model_content=convolution(), num_threads=2, target=target, device="cpu")
        interpreter.allocate_tensors()
        same_in_child(f"an interpreter on {target}", lambda interpreter=interpreter: invoked(interpreter))
    same_in_child("torch's own threads", lambda: [torch.get_num_threads(), float(torch.from_numpy(X).exp().max())])
    while_a_thread_runs(model)
    sequences()


if __name__ == "__main__":
    main()
