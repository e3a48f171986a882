import json

from tests.model_use import unused


def test_a_model_is_used_once_a_test_with_its_name_has_passed(tmp_path):
    assert unused(tmp_path / "absent", []) == []
    assert "cases.json" in unused(tmp_path, ["test_a[first]"])[0]
    (tmp_path / "cases.json").write_text(json.dumps([{"name": "first"}, {"name": "second"}]))
    assert unused(tmp_path, ["test_a[cpu-first]", "test_second", "test_b[second_too]"]) == ["second"]
