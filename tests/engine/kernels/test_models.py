"""Whole models on our own kernels: on the emulated card, and on a GPU where there is one."""

import io
from itertools import product

import numpy as np
import pytest
from PIL import Image

import litesplit
from benchmarks.cross_compiling import ARCHITECTURES
from litesplit.doctor.models import SAMPLES
from litesplit.doctor.trials import trials
from litesplit.engine.litert.normalize import normalize
from litesplit.engine.options import Kernels
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.tensors.measuring import random_sample
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model
from tests.emulated_card.device import emulated_device, launching
from tests.emulated_card.driver import select_card
from tests.engine.harness import Engine, assert_same, oracle_for
from tests.engine.kernels.harness import filling_new_tensors, planned_launches, tile_positions, with_extremes
from tests.engine.test_models import check as check_model
from tests.shared_models import each_model, named, needs_models, photo
from tests.slices import sliced

MOBILENET = "mobilenet_v1_025_128_uint8"
SMALL = "micro_speech_int8", "resnet8_cifar_int8", "keras_mobilenet_int8", MOBILENET
LARGE = "movenet_lightning_int8", "ssd_mobilenet_v1_uint8"
SHAPE_OPERATORS = "RESHAPE", "SHAPE", "STRIDED_SLICE", "PACK"
each_architecture_on_one_tile = pytest.mark.parametrize(("architecture", "tile"), [(80, 0), (89, 1), (90, -1)])


@needs_models
def test_predict_gives_mobilenet_s_reference_scores_for_the_photo(card):
    content = named(MOBILENET)
    model = litesplit.load(content, "torch", device="cpu", kernels="triton", strict=True)
    # At the model's own size, so that its input tensor is known.
    picture = Image.open(io.BytesIO(photo())).resize((128, 128))
    with launching(card, at_least=30):
        (result,) = model.predict(picture, top_k=1001, threshold=0).results
    (name,) = (tensor.name for tensor in model.signatures[0].inputs)
    (codes,) = oracle_for(content)({name: np.asarray(picture)[None]}).values()
    assert {found.index: found.score for found in result.classes} == dict(enumerate(codes[0] / 256))
    assert [(ran.fused_nodes, ran.note) for ran in model.last_run] == [(30, None)]


@pytest.mark.parametrize("trial", sliced(product(SAMPLES, ARCHITECTURES), one_in=10), ids=str)
def test_doctor_s_samples_pass(trial, card):
    name, architecture = trial
    with launching(select_card(architecture), at_least=1):
        holds, detail = trials("cpu", Kernels.TRITON, threads=1)[f"kernels: {name}"]()
    assert holds, detail


def check_on_card(content, architecture, tile):
    """Runs codes of every range as one batch. Gives the engine, and the most nodes that a partition fused."""
    device = emulated_device(architecture, tile)
    engine, oracle = Engine(content, device), oracle_for(content)
    samples = with_extremes([random_sample(engine.loaded.file, engine.signature)], engine.loaded.file.graphs[0])[:3]
    with launching(select_card(architecture), at_least=len(planned_launches(content))), filling_new_tensors():
        rows = engine.rows(samples)
    for row, sample in zip(rows, samples, strict=True):
        assert_same(engine.outputs(row), oracle(sample))
        assert not any(ran.note for ran in row.ran)
    assert device.kernels.dropped == 0
    return engine, max(ran.fused_nodes for ran in rows[0].ran)


@pytest.mark.long
@needs_models
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", SMALL)
def test_small_integer_models_run_wholly_on_our_kernels_bit_for_bit(name, architecture, card):
    for tile in tile_positions(content := named(name)):
        engine, fused_nodes = check_on_card(content, architecture, tile)
        assert fused_nodes == sum(node.op not in SHAPE_OPERATORS for node in engine.loaded.file.graphs[0].nodes)


@pytest.mark.long
@needs_models
@each_architecture_on_one_tile
@pytest.mark.parametrize("name", LARGE)
def test_large_integer_models_equal_litert(name, architecture, tile, card):
    check_on_card(named(name), architecture, tile)


@pytest.mark.long
@needs_models
@each_architecture_on_one_tile
def test_the_person_detector_equals_litert(architecture, tile, card):
    """LiteRT takes the file only once its biases have valid quantised axes."""
    check_on_card(write_model(normalize(read_model(named("person_detect_int8")))), architecture, tile)


@pytest.mark.cuda
@each_model(lambda case: "arithmetic" in case)
def test_every_model_gives_litert_s_answers_with_no_kernel_dropped(case, gpu_with_kernels):
    check_model(case, gpu_with_kernels, "torch", rows=3, steps=RUNS_BEFORE_CAPTURE)
    assert gpu_with_kernels.kernels.dropped == 0
