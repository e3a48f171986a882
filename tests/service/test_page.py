import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from examples.model import demo_model
from tests.files import picture, zipped
from tests.graphs import GraphBuilder, chain, counting_loop, packed, scaler
from tests.service.client import own_server

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=alert(1)>"
pytestmark = [
    pytest.mark.xdist_group("page"),
    pytest.mark.skipif(not CHROMIUM and "CI" not in os.environ, reason="needs chromium on the PATH"),
]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[rules])


@pytest.fixture
def blank(browser):
    faults, asked = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda request: asked.append(request.url))
        yield page
    assert faults == []
    assert [url for url in asked if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))] == []


@pytest.fixture
def page(blank, api):
    blank.goto(str(api.http.base_url))
    settled(blank)
    return blank


def settled(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def drop(page, content, name="my model.tflite"):
    make = """([hex, name]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.from(hex.match(/../g), (byte) => parseInt(byte, 16))], name));
        return transfer;
    }"""
    page.dispatch_event("body", "drop", {"dataTransfer": page.evaluate_handle(make, [content.hex(), name])})
    settled(page)


def test_a_dropped_model_is_drawn_explained_and_split_again_for_other_settings(page):
    drop(page, demo_model())
    expect(page.locator(".box.refused")).to_contain_text("L2_NORMALIZATION")
    expect(page.locator(".box.passed-over")).to_have_count(1)
    expect(page.locator(".box.delegated")).to_have_count(4)
    expect(page.locator("#advice")).to_contain_text("With this L2_NORMALIZATION node supported")
    page.click(".box.refused")
    for text in "Node 1", "no GPU kernel", "float32[1,16,16,16]", "multiply-accumulates":
        expect(page.locator("#details")).to_contain_text(text)
    page.fill("[name=max_delegated_partitions]", "2")
    page.keyboard.press("Enter")
    expect(page.locator(".box.delegated")).to_have_count(5)
    page.select_option("[name=target]", "torch")
    expect(page.locator(".box.delegated")).to_have_count(6)


def test_a_photo_and_a_random_input_run(page):
    drop(page, zipped({"labels.txt": "ant\nbee\ncat\ndog"}, demo_model()))
    page.click("#run-random")
    expect(page.locator("#result")).to_contain_text("scores float32[1,4]")
    page.set_input_files("#files input", {"name": "a.png", "mimeType": "", "buffer": picture(np.ones((5, 7, 3)))})
    page.click("#run-files")
    expect(page.locator("#problem")).to_contain_text("give mean and std")
    page.fill("[name=mean]", "0")
    page.fill("[name=std]", "255")
    page.click("#run-files")
    expect(page.locator("#result")).to_contain_text("bee")


@pytest.mark.parametrize(
    "ops", [["TANH"], ["TANH", "CEIL", "L2_NORMALIZATION"]], ids=["one partition", "5,000 partitions"]
)
def test_5000_nodes_fold_and_each_can_be_reached(page, ops):
    page.fill("[name=max_delegated_partitions]", "0")
    page.keyboard.press("Tab")
    drop(page, chain(5000, ops))
    assert 10 < page.locator(".box").count() < 60
    page.locator(".box.fold").first.click()
    expect(page.locator(".box.chosen")).to_contain_text("#0")
    page.fill("#find input", "4321")
    page.keyboard.press("Enter")
    expect(page.locator(".box.chosen")).to_contain_text("#4321")
    expect(page.locator(".box.chosen")).to_be_in_viewport()
    assert page.locator(".box").count() < 250


def test_names_stay_text(page):
    net = GraphBuilder()
    drop(page, packed(net.graph(net.op(MARKUP, net.input((1,), name=MARKUP), name=MARKUP))), MARKUP)
    page.click(".box.refused")
    for part in "#graph", "#details", "#advice", "#result", "#model":
        expect(page.locator(part)).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0


def test_every_subgraph_can_be_seen_and_a_bad_file_is_explained(page):
    drop(page, counting_loop())
    page.select_option("#subgraph", "1")
    expect(page.locator("#graph")).to_contain_text("LESS")
    drop(page, b"not a model")
    expect(page.locator("#problem")).to_contain_text("TFLite")


def test_both_pages_can_use_a_key(blank):
    with own_server(api_keys="secret", headers={"Authorization": "Bearer secret"}) as api:
        blank.goto(str(api.http.base_url))
        expect(blank.locator("#problem")).to_contain_text("needs an API key")
        blank.fill("#key", "secret")
        blank.keyboard.press("Enter")
        drop(blank, scaler())
        expect(blank.locator("#graph")).to_contain_text("MUL")
        blank.click("header a")
        expect(blank.get_by_role("button", name="Authorize")).to_be_visible()
