import hashlib

import pytest
from playwright.sync_api import expect

from examples.model import demo_model
from tests.graphs import (
    GraphBuilder,
    chain,
    counting_loop,
    echo,
    interrupted,
    nonzero,
    one_node,
    overflowing,
    packed,
    wrong_at_node_1,
)
from tests.service.client import ok
from tests.service.page.browser import MARKUP, downloaded, enter, press, rows, says, visit

pytestmark = pytest.mark.xdist_group("page")


def counted_by_cause(page):
    return [int(text.split()[0].replace(",", "")) for text in page.locator("#causes .count").all_text_contents()]


def overflow(page):
    return page.evaluate("[canvas.scrollWidth - canvas.clientWidth, canvas.scrollHeight - canvas.clientHeight]")


def test_a_split_is_drawn_explained_and_made_again_for_other_settings(page, api):
    visit(page, api, demo_model())
    says(page, "#headline", "Not whole: 4 nodes on the GPU, 2 on the CPU, 1 crossing")
    assert [page.locator(f".box.{kind}").count() for kind in ("delegated", "refused", "passed-over")] == [4, 1, 1]
    assert counted_by_cause(page) == [1, 1]
    assert overflow(page) == [0, 0]
    press(page, "#1 L2_NORMALIZATION")
    says(page, ".box.chosen", "L2_NORMALIZATION")
    says(page, "#details", "Node 1", "CPU: not supported", "no GPU kernel", "float32[1,16,16,16]")
    enter(page, "max_delegated_partitions", 2)
    says(page, "#headline", "5 nodes on the GPU, 1 on the CPU, 2 crossings")
    page.select_option("[name=target]", "torch")
    says(page, "#headline", "Whole: 6 nodes on torch, none on LiteRT")


def test_the_mobile_targets_stand_side_by_side(page, api):
    visit(page, api, chain(3, ["TANH", "CEIL"]), target="torch")
    reports = [
        ok(api.http.get(f"/models/{page.input_value('#model')}/partitions?target={target}"))["summary"]
        for target in ("ml-drift", "litert-gpu")
    ]
    assert reports[0]["cpu_nodes"] != reports[1]["cpu_nodes"]
    assert ["Nodes on the CPU", *(str(each["cpu_nodes"]) for each in reports)] in rows(page, "#targets")
    press(page, "ml-drift")
    expect(page.locator("[name=target]")).to_have_value("ml-drift")


def test_no_node_is_on_the_gpu_where_the_delegate_is_refused(page, api):
    net = GraphBuilder()
    mask = net.op("CAST", net.op("TANH", net.input((1, 3))), dtype="bool")
    visit(page, api, packed(net.graph(net.op("WHERE", mask, shape=(-1, 2), dtype="int64"))), node=0)
    says(page, "#headline", "the delegate is refused, which leaves 3 nodes on the CPU")
    says(page, "#details", "CPU: the delegate is refused")
    assert page.locator("#split .delegated").count() == 0
    assert sum(counted_by_cause(page)) == 3


def test_each_subgraph_has_its_figures_and_its_graph(page, api):
    visit(page, api, counting_loop())
    subgraphs = ok(api.http.get(f"/models/{page.input_value('#model')}/partitions?target=ml-drift"))["subgraphs"]
    wanted = [[str(len(each["ops_to_replace"])), str(each["cpu_nodes"]), str(each["crossings"])] for each in subgraphs]
    assert [row[2:] for row in rows(page, "#subgraphs")] == [["GPU", "CPU", "Crossings"], *wanted]
    page.locator("#subgraphs button").nth(1).click()
    says(page, "#graph", "LESS")


def test_2000_nodes_fold_and_each_can_be_reached(page, api):
    visit(page, api, chain(2000, ["TANH", "TANH", "L2_NORMALIZATION"]), max_delegated_partitions=0)
    assert 10 < page.locator(".box").count() < 60
    first = page.locator(".box.fold.mixed").first
    says(page, ".box.fold >> nth=0", "34 GPU, 16 CPU")
    assert [first.locator(f".band.{kind}").count() for kind in ("delegated", "refused")] == [1, 1]
    press(page, "and 660 more")
    says(page, ".box.chosen", "#20 ")
    says(page, "#causes", "#317 L2_NORMALIZATION", "and 560 more")
    page.fill("#find input", "1321")
    page.keyboard.press("Enter")
    says(page, ".box.chosen", "#1321")
    expect(page.locator(".box.chosen")).to_be_in_viewport()
    assert page.locator(".box").count() < 250


def test_a_wide_graph_opens_fitted_and_is_one_stop_for_tab(page, api):
    net = GraphBuilder()
    x = net.input((1, 4))
    for _ in range(20):
        x = net.op("TANH", x)
    visit(page, api, packed(net.graph(*(net.op("ABS", x) for _ in range(16)))))
    opening = overflow(page)
    assert opening[0] == 0 < opening[1]
    expect(page.locator(".box.port").first).to_be_in_viewport(ratio=0.99)
    press(page, "Fit")
    assert overflow(page) == [0, 0]
    for key in "Tab", "Tab", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowUp":
        page.keyboard.press(key)
    says(page, "#details", "Node 1: TANH")
    page.keyboard.press("Tab")
    expect(page.locator("#details button")).to_be_focused()
    press(page, "Reset")
    assert overflow(page) == opening


def test_names_stay_text(page, api):
    net = GraphBuilder()
    visit(page, api, packed(net.graph(net.op(MARKUP, net.input((1,), name=MARKUP), name=MARKUP))), node=0)
    for part in "#graph", "#details", "#causes", "#overview":
        says(page, part, MARKUP)
    press(page, "Fix for ml-drift")
    says(page, "#fix-status", MARKUP)
    page.click("[data-view=run]")
    for part in "#inputs", "#run-problem":
        says(page, part, MARKUP)
    assert page.locator("img").count() == 0


@pytest.mark.vulkan
def test_verify_marks_the_first_wrong_node(page, api):
    visit(page, api, wrong_at_node_1(), target="litert-gpu")
    assert page.locator(".box.wrong").count() == 0
    press(page, "Verify on ml-drift")
    says(page, "#verification", "gives wrong numbers", "The first wrong node is #1 ADD")
    says(page, ".box.wrong.chosen", "#1 ")
    visit(page, api, nonzero())
    expect(page.locator("#verification")).to_be_empty()
    assert page.locator(".box.wrong").count() == 0


def test_warnings_of_one_kind_are_one_entry_and_mark_their_nodes(page, api):
    net = GraphBuilder()
    large = net.op("MUL", net.input((1, 8)), net.constant(1000))
    visit(page, api, packed(net.graph(*(net.op("SQUARE", large) for _ in range(3)))))
    says(page, "#headline", "ml-drift", "Known to give wrong numbers", "the GPU needs")
    says(page, "#overview", "node 1 (SQUARE) overflows in fp16", "The same holds for 2 more", "#3")
    assert (page.locator("#overview .warning").count(), page.locator(".box.wrong").count()) == (1, 3)


@pytest.mark.vulkan
def test_verify_tries_fp16_unasked(page, api):
    visit(page, api, overflowing())
    press(page, "Verify on ml-drift")
    says(page, "#verification", "wrong numbers in fp16", "#1 MUL", "The cause is overflow", "after float32")


@pytest.mark.vulkan
def test_verify_says_where_nothing_was_verified(page, api):
    visit(page, api, one_node("L2_NORMALIZATION"))
    press(page, "Verify on ml-drift")
    says(page, "#verification", "It is not verified", "takes no node")


def test_fix_asks_for_the_shape_of_a_dynamic_input_and_takes_it(page, api):
    visit(page, api, echo("float32", shape=(1, -1)))
    press(page, "Fix for ml-drift")
    says(page, "#fixed", "Give a shape for 'x' above")
    page.fill("#shapes input", "1x8")
    press(page, "Fix for ml-drift")
    press(page, "Open")
    says(page, "#graph", "float32[1,8]")


def test_fix_shows_before_and_after_and_gives_the_file(page, api):
    visit(page, api, interrupted(cheap_nodes=9))
    press(page, "Fix for ml-drift")
    assert {("Whole", "no", "yes"), ("Nodes on the CPU", "2", "0")} <= set(map(tuple, rows(page, "#fixed")))
    content = downloaded(page, "Download")
    press(page, "Open")
    says(page, "#headline", "Whole: ")
    assert page.input_value("#model") == hashlib.sha256(content).hexdigest()
    expect(page.locator("#fixed")).to_be_empty()
