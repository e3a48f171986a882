import pytest
from playwright.sync_api import expect

from examples.model import demo_model
from tests.bundles import hands
from tests.files import zipped
from tests.graphs import scaler
from tests.service.client import ok
from tests.service.page.browser import MARKUP, downloaded, drop, enter, press, says, visit

pytestmark = pytest.mark.xdist_group("page")


def chosen(page):
    return page.locator("#model option:checked")


def test_a_reload_keeps_the_state_and_back_undoes_each_step(page, api):
    visit(page, api, demo_model())
    page.select_option("[name=target]", "gpu-classic")
    enter(page, "max_delegated_partitions", 3)
    page.click(".box:has-text('SOFTMAX')")
    page.click("[data-view=run]")
    enter(page, "mean", 12)
    page.reload()
    for name, value in {"target": "gpu-classic", "max_delegated_partitions": "3", "mean": "12"}.items():
        expect(page.locator(f"[name={name}]")).to_have_value(value)
    page.go_back()
    expect(page.locator("[name=mean]")).to_have_value("")
    page.go_back()
    says(page, ".box.chosen", "SOFTMAX")
    page.go_back()
    page.go_back()
    says(page, "#headline", "ml-drift", "4 nodes on the GPU")
    expect(page.locator("[name=max_delegated_partitions]")).to_have_value("")


def test_a_link_may_be_a_bare_name_and_a_wrong_one_is_explained(page, api):
    api.upload(scaler(61.0), name="linked")
    page.goto(f"{api.http.base_url.join('/')}#linked")
    says(page, "#graph", "MUL")
    visit(page, api, model=MARKUP)
    says(page, "#model-status", f"no model {MARKUP}")
    visit(page, api, model="linked", target="phone")
    says(page, "#report-status", "target")
    expect(page.locator("#graph")).to_be_hidden()


def test_every_dropped_file_is_stored_and_named_and_no_name_moves(page, api):
    held, bundle = api.upload(scaler(62.0), name="taken"), zipped({"a/hand.tflite": scaler(63.0)})
    visit(page, api)
    files = {"Mon été (1).tflite": scaler(64.0), f"{MARKUP}.task": bundle[:-30], "taken.tflite": scaler(65.0)}
    drop(page, files | {"both.task": bundle})
    says(page, "#upload-status", f"{MARKUP}.task: ", "cut short")
    page.reload()
    expect(chosen(page)).to_have_text("Mon_ete_1")
    assert {"taken", "taken-2", "both.hand"} <= set(page.locator("#model option").all_text_contents())
    assert ok(api.http.get("/models/taken"))["id"] == held


def test_a_dropped_model_leaves_a_bundle_its_name(page, api):
    api.upload(hands(), name="waving")
    visit(page, api)
    drop(page, {"waving.tflite": scaler(68.5)})
    expect(chosen(page)).to_have_text("waving-2")


def test_a_model_is_named_downloaded_and_deleted(page, api):
    api.upload(scaler(66.0), name="in-use")
    api.upload(scaler(67.0), name="old")
    visit(page, api, model="old")
    press(page, "Manage…")
    for name, refusal in ("in-use", "is in use"), ("my model", "cannot be a name"), ("a/b", "cannot be a name"):
        page.fill("#new-name", name)
        press(page, "Add")
        says(page, "#manage-status", refusal)
    page.fill("#new-name", "new")
    press(page, "Add")
    press(page, "Remove old")
    expect(chosen(page)).to_have_text("new")
    assert downloaded(page, "Download") == scaler(67.0)
    press(page, "Delete…")
    expect(page.locator("#welcome")).to_be_visible()
    assert api.http.get("/models/new").status_code == 404


def test_deleting_a_model_with_several_names_lists_them_first(page, api):
    for name in "first-name", "second-name":
        model = api.upload(scaler(68.0), name=name)
    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.message))
    visit(page, api, model=model)
    press(page, "Manage…")
    press(page, "Delete…")
    expect(page.locator("#welcome")).to_be_visible()
    assert "first-name, second-name" in asked[0] and api.http.get(f"/models/{model}").status_code == 404


def test_the_page_recovers_when_the_server_answers_again(page, api):
    visit(page, api, demo_model())
    page.context.set_offline(True)
    page.select_option("[name=target]", "cpu")
    expect(page.locator("#offline")).to_be_visible()
    page.context.set_offline(False)
    says(page, "#headline", "6 on LiteRT")
    expect(page.locator(".problem:visible")).to_have_count(0)


def test_a_narrow_window_needs_no_scrolling_sideways(page, api):
    page.set_viewport_size({"width": 360, "height": 640})
    for view, part in ("split", "#canvas"), ("run", "#run-button"):
        visit(page, api, demo_model(), view=view, node=1)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator(part).bounding_box()["width"] > 300
