import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from litesplit.engine.tflite.builder import GraphBuilder
from tests.files import npy, picture, recording
from tests.graphs import echo, packed, scaler
from tests.python.test_ultralytics_tasks import rotated
from tests.service.client import ok
from tests.service.page.browser import MARKUP, choose, downloaded, drop, enter, press, rows, says, settled, visit
from tests.task_models import WORDS, passing, regex_embedder, two_boxes, word_lookups

pytestmark = pytest.mark.xdist_group("page")
SCALING = {"mean": 0, "std": 255}
WHITE, BLUE = (255, 255, 255), (0, 0, 255)


def photo(**options):
    """640 by 320, white on the left and blue on the right."""
    return picture(np.repeat([[WHITE, BLUE]], 320, 0).repeat(320, 1), **options)


def of_a_picture(outputs):
    net = GraphBuilder()
    return packed(net.graph(*outputs(net, net.input((1, 8, 8, 3), name="image"))))


def colours(net, x):
    return net.op("MEAN", x, net.constant([1, 2], "int32"), shape=(1, 3))


def constant(net, x, values):
    """The values, whatever the picture."""
    nothing = net.op("MUL", net.op("SUM", x, net.constant([0, 1, 2, 3], "int32"), shape=()), net.constant(0))
    return net.op("ADD", net.constant(values), nothing)


def classifier(beta=1.0):
    return of_a_picture(lambda net, x: [net.op("SOFTMAX", colours(net, x), beta=beta)])


def run(page, files=None):
    if files:
        choose(page.locator("#inputs input").first, files)
    press(page, "Run")


def pixels(page, label="Download the picture"):
    return Image.open(io.BytesIO(downloaded(page, label))).convert("RGB")


def origin(page, name):
    return page.locator(f"[data-setting={name}] small")


def test_boxes_are_drawn_on_the_photo_after_its_exif_turn(page, api):
    exif = Image.Exif()
    exif[0x0112] = 6
    visit(page, api, two_boxes(), view="run")
    expect(origin(page, "std")).to_have_text("from the model's file")
    run(page, {"turned.jpg": photo(kind="JPEG", exif=exif)})
    assert rows(page, "#result")[1] == ["dog", "0.9", "80, 160, 160, 320"]
    drawn = pixels(page)
    assert (drawn.size, drawn.getpixel((80, 250)), drawn.getpixel((160, 250))) == ((320, 640), (0, 130, 200), WHITE)
    assert json.loads(downloaded(page, "Download as JSON"))["results"][0]["detections"][0]["box"] == [80, 160, 160, 320]


def test_a_rotated_box_is_drawn_turned(page, api):
    visit(page, api, rotated([0.5, 0.5, 0.5, 0.125, 0, 0.9, np.pi / 2]), view="run")
    run(page, {"a.png": picture(np.full((640, 640, 3), 255))})
    assert [pixels(page).getpixel(at) for at in ((320, 480), (480, 320))] == [(0, 130, 200), WHITE]


def test_an_animation_shows_its_first_frame_and_says_so(page, api):
    visit(page, api, two_boxes(), view="run")
    run(page, {"a.gif": photo(kind="GIF", save_all=True, append_images=[Image.new("RGB", (640, 320))], duration=100)})
    says(page, "#result", "the first of 2 frames")
    assert pixels(page).getpixel((10, 310)) == WHITE
    assert [each["frame"] for each in json.loads(downloaded(page, "Download as JSON"))["results"]] == [0, 1]


def test_keypoints_a_mask_and_a_new_picture_are_drawn(page, api):
    points = of_a_picture(lambda net, x: [constant(net, x, [[[[0.5, 0.25, 0.9], [0.5, 0.75, 0.9]]]])])
    visit(page, api, points, view="run", **SCALING)
    run(page, {"a.png": photo()})
    assert [pixels(page).getpixel(at) for at in ((160, 160), (160, 200))] == [(230, 25, 75), WHITE]

    negative = of_a_picture(lambda net, x: [net.op("SUB", x, net.constant([1, 0.5, 0]))])
    visit(page, api, negative, view="run", task="segmentation", **SCALING)
    run(page, {"a.png": photo()})
    assert rows(page, "#result")[1:] == [["class 2", "100%"]]
    assert pixels(page).getpixel((100, 100)) == pytest.approx((148, 214, 156), abs=2)
    assert pixels(page, "Download the mask").getpixel((0, 0)) == (2, 2, 2)

    page.select_option("[name=task]", "image")
    run(page)
    assert pixels(page).getpixel((7, 7)) == BLUE
    assert page.locator("#result canvas").last.evaluate("canvas => canvas.width") == 8


def test_settings_say_where_they_came_from_are_saved_and_never_carry_over(page, api):
    other = api.upload(classifier(3.0))
    visit(page, api, classifier(2.0), view="run")
    run(page, {f"{MARKUP}.png": photo(), "notes.txt": b"no picture"})
    says(page, "#run-status", "give mean and std")
    enter(page, "mean", 0)
    enter(page, "std", "255, 255, 255")
    choose(page.locator("#labels"), {"labels.txt": f"0 red\r\n1 green\r\n2 {MARKUP}\r\n".encode("utf-16")})
    run(page)
    says(page, "#result header", f"{MARKUP}.png, notes.txt", "mean 0 (set here)", "top_k 5 (the default)")
    assert rows(page, "#result")[1][:2] == [MARKUP, "2"]
    says(page, "#result .problem", "'notes.txt'")
    assert page.locator("img").count() == 0

    press(page, "Save with the model")
    route = f"/models/{page.input_value('#model')}/settings"
    assert ok(api.http.get(route)) == {"mean": [0], "std": [255] * 3, "labels": ["red", "green", MARKUP]}
    page.reload()
    expect(origin(page, "labels")).to_have_text("3 labels, saved with the model")
    expect(page.locator("[name=std]")).to_have_attribute("placeholder", "255, 255, 255")
    enter(page, "mean", "many")
    press(page, "Save with the model")
    says(page, "#save-status", "The setting mean is many")

    page.select_option("#model", other)
    settled(page)
    expect(page.locator("[name=mean]")).to_have_value("")
    expect(origin(page, "mean")).to_have_text("not set")
    page.go_back()
    press(page, "Remove what is saved")
    assert ok(api.http.get(route)) == {}


def test_a_recording_has_a_timeline_at_the_saved_sample_rate(page, api):
    net = GraphBuilder()
    level = net.op("MEAN", net.input((1, 4000)), net.constant([1], "int32"), shape=(1, 1), keep_dims=True)
    scores = net.op("SOFTMAX", net.op("MUL", level, net.constant([[20, -20]]), shape=(1, 2)), beta=1.0)
    visit(page, api, packed(net.graph(scores)), view="run")
    expect(origin(page, "sample_rate")).to_contain_text("not set")
    enter(page, "sample_rate", 4000)
    press(page, "Save with the model")
    drop(page, {"steps.wav": recording(np.repeat([9000, 9000, -9000], 8000), rate=8000)})
    run(page)
    says(page, "#result", "steps.wav", "sample_rate 4000 (saved with the model)", "3 windows")
    cells = "cells => cells.map(cell => [cell.x.baseVal.value, Math.round(cell.getAttribute('opacity'))]).sort()"
    drawn = [row.locator("rect").evaluate_all(cells) for row in page.locator(".timeline svg").all()]
    assert sorted(drawn) == [[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [2, 0]]]

    page.select_option("[name=task]", "tensors")
    run(page)
    says(page, "#result h3", "float32[3,1,2]")


def test_a_text_is_typed_into_a_box_and_gives_an_embedding(page, api):
    visit(page, api, regex_embedder(), view="run")
    page.get_by_label("Text").fill("it's good")
    run(page)
    says(page, "#result", "embedding float32[8]", "1, 4, 3, 0")


def test_a_vocabulary_is_asked_for_and_saved_and_a_text_that_is_cut_says_so(page, api):
    visit(
        page, api, word_lookups("ids", description="its settings are saved by the page"), view="run", task="embedding"
    )
    page.get_by_label("Text").fill("it's good " * 3)
    run(page)
    says(page, "#run-status", "as vocabulary")
    choose(page.locator("#vocabulary"), {"words.txt": WORDS})
    press(page, "Save with the model")
    expect(origin(page, "vocabulary")).to_have_text("5 tokens, saved with the model")
    run(page)
    says(page, "#result", "1, 4, 3, 4, 3, 4", "only its start was read")


@pytest.mark.parametrize("task", ["classification", "tensors"])
def test_settings_for_pictures_neither_block_an_array_nor_are_listed_for_it(page, api, task):
    visit(page, api, classifier(5.0 + len(task)), view="run", task=task)
    ok(api.http.put(f"/models/{page.input_value('#model')}/settings", json={"mean": 3, "std": 255}))
    page.reload()
    enter(page, "std", 9)
    shape = ok(api.http.get(f"/models/{page.input_value('#model')}"))["signatures"][0]["inputs"][0]["shape"]
    run(page, {"pixels.npy": npy(np.ones(shape, np.float32))})
    says(page, "#result header", "pixels.npy", "Ran on this server")
    assert "mean" not in page.inner_text("#result header") and "std" not in page.inner_text("#result header")


def test_a_further_input_is_typed_beside_the_picture(page, api):
    visit(page, api, packed(passing((1, 8, 8, 3), "shift")), view="run", task="image", **SCALING)
    page.get_by_label("Values for shift").fill("-1")
    run(page, {"a.png": photo()})
    says(page, "#result h2", "x: a.png; shift: “-1”")
    assert pixels(page).getpixel((7, 7)) == (255, 255, 0)


@pytest.mark.parametrize(
    ("dtype", "typed", "shown", "values"),
    [
        ("float32", "[1.5, \N{MINUS SIGN}2]\n3e2", "From -2 to 300. The largest is at [2]", [1.5, -2, 300]),
        ("int64", "7; -9", "7, -9", [7, -9]),
    ],
)
def test_typed_values_give_a_tensor_that_can_be_downloaded(page, api, dtype, typed, shown, values):
    visit(page, api, echo(dtype), view="run")
    page.fill("#inputs textarea", typed)
    run(page)
    says(page, "#result", f"y {dtype}[{len(values)}]", shown)
    np.testing.assert_array_equal(
        np.load(io.BytesIO(downloaded(page, "Download .npy"))), np.array(values, dtype), strict=True
    )


def test_an_error_stays_beside_its_button_until_it_is_acted_on(page, api):
    visit(page, api, scaler(), view="run")
    page.fill("#inputs textarea", "1,5 2,5")
    run(page)
    press(page, "Split")
    page.click("[data-view=run]")
    says(page, "#run-status", "takes 2 values, not 4")
    page.select_option("#inputs select", "random")
    run(page)
    expect(page.locator("#run-status")).to_be_empty()
    says(page, "#result", "on random values", "y float32[1,2]")


def test_a_result_is_never_shown_under_another_model_or_other_settings(page, api):
    other, held = api.upload(scaler(5.0)), []
    visit(page, api, scaler(), view="run")
    page.fill("#inputs textarea", "1 2")
    run(page)
    says(page, "#result code", "2, 4")
    page.select_option("[name=precision] >> visible=true", "fast")
    expect(page.locator("#result")).to_be_empty()
    says(page, "#earlier", "2, 4", "precision exact")

    page.route("**/infer", lambda route: held.append(route))
    with page.expect_request("**/infer"):
        page.click("#run-button")
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/infer")):
        page.select_option("#model", other)
    settled(page)
    assert page.locator("article").count() == 0
    expect(page.locator("#run-status")).to_be_empty()
