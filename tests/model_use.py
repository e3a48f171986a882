"""A pytest plugin: with `--require-models`, a run fails if the test models are there and one of them went unused."""

import json

import pytest

from benchmarks.models import FOLDER


def unused(folder, passed):
    """What the folder holds and none of the tests that passed has in its id."""
    if not (listing := folder / "cases.json").exists():
        return [f"all, for want of {listing}"] if folder.exists() else []
    used = {word for test in passed for word in test.partition("[")[2].rstrip("]").split("-")}
    return [case["name"] for case in json.loads(listing.read_text()) if case["name"] not in used]


class ModelUse:
    def __init__(self):
        self.passed = []

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.passed.append(report.nodeid)

    def pytest_sessionfinish(self, session):
        if names := unused(FOLDER, self.passed):
            print(f"\nThese test models in {FOLDER} went unused: {', '.join(names)}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
