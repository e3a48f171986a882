"""Headless Chromium, and what a user does in it."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    if not CHROMIUM:
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs chromium on the PATH")
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[rules])


@contextmanager
def watched_tab(browser):
    """A tab that must raise no error, break no policy and ask nothing of another host."""
    faults, asked = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda request: asked.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog))
        yield page
    assert faults == []
    assert [url for url in asked if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))] == []


def settled(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def visit(page, api, content=None, **state):
    """Follow a link to the model, with that state."""
    model = {"model": api.upload(content)} if content else {}
    page.goto(f"{api.http.base_url.join('/')}#{urlencode(model | state)}")
    settled(page)


def drop(page, files):
    make = """(files) => {
        const transfer = new DataTransfer();
        for (const [name, bytes] of Object.entries(files)) transfer.items.add(new File([Uint8Array.from(bytes)], name));
        return transfer;
    }"""
    transfer = page.evaluate_handle(make, {name: list(content) for name, content in files.items()})
    page.dispatch_event("body", "drop", {"dataTransfer": transfer})
    settled(page)


def choose(picker, files):
    picker.set_input_files([{"name": name, "mimeType": "", "buffer": content} for name, content in files.items()])


def enter(page, name, value):
    page.fill(f"[name={name}]", str(value))
    page.keyboard.press("Enter")
    settled(page)


def press(page, label):
    page.get_by_role("button", name=label, exact=True).last.click()
    settled(page)


def downloaded(page, label):
    with page.expect_download() as download:
        press(page, label)
    return Path(download.value.path()).read_bytes()


def says(page, selector, *texts):
    for text in texts:
        expect(page.locator(selector)).to_contain_text(text)


def rows(page, selector):
    return page.locator(f"{selector} tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(c => c.textContent))"
    )
