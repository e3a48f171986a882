import ast
from collections import defaultdict

from tools.local_server import ROOT


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in (ROOT / "app").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(path)
    assert "Settings" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
