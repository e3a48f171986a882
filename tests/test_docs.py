import re
from dataclasses import fields

import pytest

import litesplit
from examples.model import demo_model
from litesplit.api.http.errors import ROUTING_CODES, STATUSES
from litesplit.config import Limits
from tests.bundles import hands
from tests.files import picture
from tests.task_models import two_boxes
from tests.videos import plain, video
from tools.generate_docs import OPERATORS, REWRITES, operators_page, rewrites_page
from tools.local_server import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_operator_list_is_current():
    assert OPERATORS.read_text() == operators_page(), "run `make docs`"


def test_the_list_of_rewrites_is_current():
    assert REWRITES.read_text() == rewrites_page(), "run `make docs`"


def test_every_error_code_is_listed_with_its_status():
    listed = set(re.findall(r"^\| (\d{3}) \| `(\w+)`", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE))
    codes = [*((status, error.code) for error, status in STATUSES.items()), *ROUTING_CODES.items()]
    assert listed == {(str(status), code) for status, code in codes}


def test_every_limit_is_listed_with_its_default():
    page = (ROOT / "docs" / "operations.md").read_text()
    for limit in fields(Limits):
        assert f"| `{Limits.variable(limit.name)}` | {limit.default:,} |" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_paths_on_the_architecture_page_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.js)|\w+(?:/\w+)+)`", page)
    tops = [ROOT / top for top in ("app", "tests", "tools")]
    found = [f"/{path.relative_to(ROOT)}" for top in tops for path in (top, *top.rglob("*"))]
    assert len(paths) > 50
    assert [path for path in paths if not any(each.endswith(f"/{path}".rstrip("/")) for each in found)] == []


@pytest.mark.filterwarnings("error::litesplit.FallbackWarning")
@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "docs" / "python.md"], ids=lambda page: page.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "model.tflite").write_bytes(demo_model())
    (tmp_path / "ssd_mobilenet.tflite").write_bytes(two_boxes())
    (tmp_path / "photo.jpg").write_bytes(picture([[0]], "JPEG"))
    (tmp_path / "hand_landmarker.task").write_bytes(hands())
    (tmp_path / "wave.mp4").write_bytes(video(plain((0, 255, 0), (0, 255, 0))))
    monkeypatch.chdir(tmp_path)
    examples, names = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL), {}
    for example in examples:
        exec(example, names)
    assert names["model"].last_run


def test_every_public_name_is_on_the_python_page():
    page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in litesplit.__all__ if not re.search(rf"`(litesplit\.)?{name}`", page)] == []
