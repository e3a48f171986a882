from packaging.version import Version

from tools.floors import ROOT, floors, lowest
from tools.floors import tested as pinned


def test_the_floors_are_those_that_were_last_tried():
    assert (ROOT / "constraints-lowest.txt").read_text().partition("\n")[2] == lowest(), "run `make test-lowest`"


def test_no_floor_is_above_its_tested_version():
    assert [name for name, floor in floors().items() if Version(floor) > Version(pinned()[name])] == []
