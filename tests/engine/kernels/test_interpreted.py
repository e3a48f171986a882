"""The kernels under TRITON_INTERPRET=1, in a child process, since Triton decides on that as it is imported."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from litesplit.engine.options import Kernels
from litesplit.engine.runtime.backends.torch.device import open_device
from tests.engine.kernels.cases import KERNEL_CASES
from tests.engine.kernels.harness import check
from tests.engine.kernels.padded_cases import PADDED
from tests.slices import sliced

pytestmark = pytest.mark.xdist_group("interpreted")


@pytest.fixture(scope="module")
def child():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=os.putenv, initargs=("TRITON_INTERPRET", "1")) as pool:
        yield pool


def check_interpreted(case):
    torch.set_num_threads(1)
    check(case, open_device("cpu", kernels=Kernels.TRITON))


@pytest.mark.parametrize("case", sliced(KERNEL_CASES + PADDED, 47), ids=str)
def test_triton_s_interpreter_equals_litert(case, child):
    child.submit(check_interpreted, case).result()
