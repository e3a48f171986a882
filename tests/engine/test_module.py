"""`Model.module`, and the Python package on each device."""

import copy

import numpy as np
import pytest
import torch

import litesplit
from litesplit.engine.tflite.builder import GraphBuilder
from tests.engine.harness import CudaRules
from tests.graphs import counting_loop, interrupted, packed, scaler
from tests.shared_models import content_of, each_model

WEIGHTS = np.random.default_rng(0).uniform(-1, 1, (4, 3, 3, 2)).astype(np.float32)
pytestmark = pytest.mark.filterwarnings("error::litesplit.FallbackWarning")


def convolution():
    net = GraphBuilder()
    x = net.input((1, 5, 5, 2), name="input")
    x = net.op("CONV_2D", x, net.constant(WEIGHTS), net.constant(np.ones(4)), stride_h=1, stride_w=1)
    return packed(net.graph(net.op("SOFTMAX", net.op("TANH", x), beta=1.0, name="y")))


def in_plain_torch(x):
    weights = torch.from_numpy(WEIGHTS).permute(0, 3, 1, 2)
    return (torch.conv2d(x.permute(0, 3, 1, 2), weights, padding=1) + 1).permute(0, 2, 3, 1).tanh().softmax(-1)


@pytest.mark.parametrize("rows", [1, 3])
def test_values_and_gradients_are_those_of_the_same_network_in_torch(device, rows):
    module, x = litesplit.load(convolution(), device=str(device)).module(), torch.randn(rows, 5, 5, 2)
    with torch.inference_mode():
        module(x)
    ours, theirs = x.to(str(device)).detach().requires_grad_(), x.clone().requires_grad_()
    got, wanted = module(input=ours)["y"], in_plain_torch(theirs)
    for y in got, wanted:
        y[..., 0].square().sum().backward()
    assert got.device == ours.device
    assert [(part.backend, part.device) for part in module.last_run] == [("torch", str(device))]
    torch.testing.assert_close(got.cpu(), wanted)
    torch.testing.assert_close(ours.grad.cpu(), theirs.grad)


def is_differentiable(case):
    """The toy decoder's outputs depend on none of its float inputs."""
    return case["group"] in ("float", "modern") and case["arithmetic"] == "float" and "toy_kv" not in case["name"]


@each_model(is_differentiable)
def test_a_float_model_passes_gradients_to_its_inputs(case, device):
    model = litesplit.load(content_of(case), device=str(device))
    signature = model.signatures[0]
    inputs = {
        tensor.name: torch.rand([max(n, 1) for n in tensor.shape], requires_grad=True)
        if tensor.dtype == "float32"
        else torch.zeros([max(n, 1) for n in tensor.shape], dtype=torch.int32)
        for tensor in signature.inputs
    }
    if floats := [x for x in inputs.values() if x.requires_grad]:
        total = sum(y.square().sum() for y in model.module(signature.key)(**inputs).values())
        gradients = [each for each in torch.autograd.grad(total, floats, allow_unused=True) if each is not None]
        assert gradients
        assert all(gradient.isfinite().all() for gradient in gradients)
    else:
        assert not any(y.requires_grad for y in model.module(signature.key)(**inputs).values())


def test_it_follows_to_and_reads_nothing_on_the_host():
    """A tensor on `meta` has no values, so any trip through the host would raise."""
    model = litesplit.load(convolution(), device="cpu")
    pipeline = torch.nn.Sequential(torch.nn.ReLU(), model.module()).to("meta").half()
    pipeline(torch.empty(3, 5, 5, 2, device="meta"))
    with CudaRules():
        y = pipeline(torch.empty(3, 5, 5, 2, device="meta"))["y"]
    assert (y.device.type, y.shape, model.device.type) == ("meta", (3, 5, 5, 4), "cpu")


@pytest.mark.cuda
def test_it_moves_to_the_gpu_and_back_and_never_waits_for_it():
    module, x = litesplit.load(convolution(), device="cpu").module(), torch.randn(2, 5, 5, 2)
    on_gpu = x.cuda()
    module.cuda()(on_gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = module(on_gpu)["y"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.is_cuda
    torch.testing.assert_close(y.cpu(), module.cpu()(x)["y"])


def test_it_can_be_copied_and_has_no_state_to_save():
    module = copy.deepcopy(litesplit.load(scaler(), device="cpu").module())
    assert (module(torch.ones(1, 2))["y"].tolist(), module.state_dict()) == ([[2, 2]], {})


def test_the_callers_modes_do_not_change_the_answer():
    module, x = litesplit.load(convolution(), device="cpu").module(), torch.randn(1, 5, 5, 2)
    with torch.autocast("cpu"):
        y = module(x)["y"]
        assert torch.is_autocast_enabled("cpu")
    torch.testing.assert_close(y, in_plain_torch(x))


def test_torchs_function_transforms_pass_through_it():
    module, x = litesplit.load(convolution(), device="cpu").module(), torch.randn(2, 1, 5, 5, 2)
    ours, theirs = (torch.func.jacrev(each)(x[0]) for each in (lambda x: module(x)["y"], in_plain_torch))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.vmap(module)(x)["y"][:, 0], in_plain_torch(x[:, 0]))


def test_plain_values_may_stand_beside_tensors():
    module = litesplit.load(counting_loop(), device="cpu").module()
    assert module(torch.ones(2), limit=2)["y"].tolist() == [4, 4]


def test_rows_whose_loops_differ_keep_their_gradients():
    module, x = litesplit.load(counting_loop(), device="cpu").module(), torch.ones(2, 2, requires_grad=True)
    module(x, limit=torch.tensor([1, 3]))["y"].sum().backward()
    assert x.grad.tolist() == [[2, 2], [8, 8]]


def test_a_partition_on_litert_runs_but_refuses_gradients():
    module, x = litesplit.load(interrupted(), "gpu-classic", device="cpu").module(), torch.rand(2, 8, 8, 4)
    (split,), (whole,) = module(x).values(), litesplit.load(interrupted(), device="cpu").run(x).values()
    torch.testing.assert_close(split, whole)
    assert [part.backend for part in module.last_run] == ["litert", "torch"]
    with pytest.raises(litesplit.Error, match="No gradient passes"):
        module(x.requires_grad_())


@pytest.mark.parametrize(("ordered", "named"), [(2, []), (1, ["x"]), (0, [])])
def test_each_input_is_given_once(ordered, named):
    with pytest.raises(litesplit.Error, match="once"):
        litesplit.load(scaler()).module()(*[torch.ones(1, 2)] * ordered, **dict.fromkeys(named, torch.ones(1, 2)))


@pytest.mark.cuda
def test_on_a_gpu_the_interpreter_uses_it_unasked_and_leaves_torchs_switches_alone():
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark
    interpreter = litesplit.Interpreter(model_content=scaler())
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.float32([[1, 2]]))
    interpreter.invoke()
    assert interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).tolist() == [[2, 4]]
    assert [part.device for part in interpreter.last_run] == ["cuda:0"]
    assert (
        torch.backends.cuda.matmul.allow_tf32,
        torch.backends.cudnn.allow_tf32,
        torch.backends.cudnn.benchmark,
    ) == before
