import pytest

from tests.service.page.browser import chromium, watched_tab


@pytest.fixture(scope="package")
def tab():
    with chromium() as browser, watched_tab(browser) as page:
        yield page


@pytest.fixture
def page(tab):
    """The one tab, since opening another costs more than most tests. Each test starts with a new document."""
    tab.set_viewport_size({"width": 1280, "height": 720})
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    tab.context.set_offline(False)
    tab.goto("about:blank")
