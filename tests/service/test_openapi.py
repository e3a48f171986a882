import os
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from examples.model import demo_model
from litesplit.api.http.errors import STATUSES
from tests.files import picture
from tests.service.client import ok

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PHOTO = picture(np.full((40, 60, 3), 128, np.uint8))
FILES = {"/models": demo_model(), "/infer": PHOTO, "/models/{id}/predict": PHOTO}
FORM = "multipart/form-data"


@pytest.fixture
def document(api):
    return ok(api.http.get("/openapi.json"))


def operations(document):
    """In the order of a user's visit: the upload, then the others as they are listed, and removals last."""
    listed = [(method, path, each) for path, methods in document["paths"].items() for method, each in methods.items()]
    return sorted(
        listed, key=lambda row: (row[:2] != ("post", "/models"), row[0] == "delete", row[1] == "/models/{id}")
    )


def test_every_reference_leads_to_a_schema(api, document):
    names = set(re.findall(r'"#/components/schemas/([^"]+)"', api.http.get("/openapi.json").text))
    assert "FixRequest" in names
    assert names <= set(document["components"]["schemas"])


def test_every_error_is_described_under_its_status(document):
    described = {
        (status, code)
        for *_, operation in operations(document)
        for status, reply in operation["responses"].items()
        for code in re.findall(r"`(\w+)`: [A-Z]", reply["description"])
    }
    expected = {(str(status), error.code) for error, status in STATUSES.items()}
    assert expected - described == {("401", "unauthorized"), ("404", "unknown_route"), ("500", "internal_error")}
    assert [error for error in STATUSES if not error.__doc__] == []


def test_the_upload_has_one_name_field(document):
    upload = document["paths"]["/models"]["post"]
    assert [parameter["name"] for parameter in upload["parameters"]] == ["name"]
    assert list(upload["requestBody"]["content"][FORM]["schema"]["properties"]) == ["file"]


def json_example(document, operation):
    body = operation.get("requestBody", {}).get("content", {}).get("application/json")
    if body is None or "example" in body:
        return body and body["example"]
    name = body["schema"].get("$ref", "").rpartition("/")[2]
    return document["components"]["schemas"].get(name, body["schema"])["examples"][0]


def test_every_example_succeeds_on_the_demo_model(api, document, vulkan):
    for method, path, operation in operations(document):
        given = {"path": {}, "query": {}}
        for parameter in operation.get("parameters", ()):
            if (value := parameter.get("example", parameter["schema"].get("default"))) is not None:
                given[parameter["in"]][parameter["name"]] = value
        body = {"json": json_example(document, operation)}
        if form := operation.get("requestBody", {}).get("content", {}).get(FORM):
            fields = {name: each["example"] for name, each in form["schema"]["properties"].items() if "example" in each}
            if path in FILES and not body["json"]:
                body = {"data": fields, "files": {"file": FILES[path]}}
        reply = api.http.request(method, path.format(**given["path"]), params=given["query"], **body)
        assert reply.is_success, (method, path, reply.text)


@pytest.mark.skipif(not CHROMIUM and "CI" not in os.environ, reason="needs chromium on the PATH")
def test_the_forms_succeed_in_a_browser_as_they_are_filled_in(api):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.goto(f"{api.http.base_url}/docs")
        for path in *FILES, "/models/{id}/compare":
            block = page.locator(".opblock-post", has=page.locator(f'[data-path="{path}"]'))
            block.locator(".opblock-summary-control").click()
            block.locator(".try-out__btn").click()
            block.locator(".body-param-content-type select").select_option(FORM)
            if path in FILES:
                file = {"name": "chosen", "mimeType": "", "buffer": FILES[path]}
                block.locator("input[type=file]").first.set_input_files(file)
            with page.expect_response(lambda reply: reply.request.method == "POST", timeout=120_000) as sent:
                block.locator(".execute").click()
            assert sent.value.ok, (path, sent.value.text())
            assert not any("error" in result for result in sent.value.json().get("results", ()))
            block.locator(".opblock-summary-control").click()
