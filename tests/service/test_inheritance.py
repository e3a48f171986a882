"""Saved settings that follow a name to its next model."""

from itertools import count

import numpy as np
import pytest

from litesplit.engine.tflite.builder import GraphBuilder
from tests.files import picture, zipped
from tests.graphs import interrupted, packed
from tests.service.client import ok
from tests.task_models import channel_means, colours, described, pixels

GREEN = picture(np.full((6, 10, 3), [0, 255, 0]))
SAVED = {"top_k": 1, "labels": ["r", "g", "b"], "mean": [0], "std": [255]}
NUMBERS = count()


def classifier(graph=None):
    """Bytes, and therefore settings, that no other test shares."""
    return packed(graph or channel_means(), description=f"heir {next(NUMBERS)}")


@pytest.fixture
def name(api):
    """A name whose model has saved settings."""
    api.upload(classifier(), name=(name := f"heir-{next(NUMBERS)}.m"))
    ok(api.http.put(f"/models/{name}/settings", json=SAVED))
    return name


def settings(api, reference):
    return ok(api.http.get(f"/models/{reference}/settings"))


def uploaded(api, name, content):
    return ok(api.http.post("/models", content=content, params={"name": name}))


def bundled(api, name, content):
    return uploaded(api, name.removesuffix(".m"), zipped({"m.tflite": content}))


def moved(api, name, content):
    return ok(api.http.put(f"/names/{name}", json={"model_id": api.upload(content), "warm": False}))


def rolled_back(api, name, content):
    present = ok(api.http.get(f"/names/{name}"))["model_id"]
    uploaded(api, name, content)
    ok(api.http.put(f"/models/{name}/settings", json={}))
    ok(api.http.put(f"/names/{name}", json={"model_id": present, "warm": False}))
    return ok(api.http.post(f"/names/{name}/rollback", json={"warm": False}))


@pytest.mark.parametrize("take_over", [uploaded, bundled, moved, rolled_back])
def test_a_model_that_takes_over_a_name_inherits_its_saved_settings(api, name, take_over):
    old = ok(api.http.get(f"/names/{name}"))["model_id"]
    (note,) = take_over(api, name, content := classifier())["notes"]
    assert "inherits the saved settings ['labels', 'mean', 'std', 'top_k']" in note
    reply = ok(api.http.post(f"/models/{name}/predict", files={"file": GREEN}))
    assert reply["model_id"] == api.upload(content)
    assert [each["label"] for each in reply["results"][0]["classes"]] == ["g"]
    assert settings(api, old) == settings(api, name) == SAVED


@pytest.mark.parametrize("takes_name", [False, True])
def test_a_fixed_model_inherits_from_its_original_and_not_from_the_names_last_model(api, name, takes_name):
    original, saved = api.upload(interrupted(cheap_nodes=11 + takes_name)), {"task": "image", "mean": [3], "std": [5]}
    ok(api.http.put(f"/models/{original}/settings", json=saved))
    report = ok(api.http.post(f"/models/{original}/fix", json={"verify": False, "name": name if takes_name else None}))
    assert report["model_id"] != original and settings(api, report["model_id"]) == saved
    assert f"The model inherits the saved settings ['mean', 'std', 'task'] of model {original[:12]}." in report["notes"]
    assert settings(api, name) == (saved if takes_name else SAVED)


def test_a_model_keeps_settings_of_its_own_and_the_notes_say_what_they_lack(api, name):
    own = {"top_k": 2, "mean": [1], "std": [2]}
    ok(api.http.put(f"/models/{api.upload(content := classifier())}/settings", json=own))
    (note,) = moved(api, name, content)["notes"]
    assert "lack ['labels']" in note and settings(api, name) == own


def test_settings_that_do_not_fit_are_left_and_named(api, name):
    net = GraphBuilder()
    means = net.op("MEAN", net.input((1, 4, 4, 3), name="image"), net.constant([1, 3], "int32"), shape=(1, 4))
    inherited, left = uploaded(api, name, classifier(net.graph(net.op("SOFTMAX", means, beta=1.0))))["notes"]
    assert "['mean', 'std', 'top_k']" in inherited and "['labels']" in left and "4 classes" in left
    assert settings(api, name) == {"top_k": 1, "mean": [0], "std": [255]}


def test_inherited_settings_hide_only_metadata_that_they_hid_before(api, name):
    contents = [colours() + bytes([0, next(NUMBERS)]) for _ in range(2)]
    _, left = uploaded(api, name, contents[0])["notes"]
    assert "['labels']" in left and "metadata" in left and "labels" not in settings(api, name)
    ok(api.http.put(f"/models/{name}/settings", json=SAVED))
    uploaded(api, name, contents[1])
    assert settings(api, name) == SAVED


def test_a_scaling_for_another_input_type_hides_no_metadata(api):
    net = GraphBuilder()
    floats = net.op("CAST", net.input((1, 4, 4, 3), "uint8", name="image"), dtype="float32")
    means = net.op("MEAN", floats, net.constant([1, 2], "int32"), shape=(1, 3))
    api.upload(described(net.graph(means), [pixels()], [{}]), name="retyped")
    ok(api.http.put("/models/retyped/settings", json={"task": "classification", "mean": [0], "std": [1]}))
    _, left = uploaded(api, "retyped", described(channel_means(), [pixels()], [{}]))["notes"]
    assert "['mean', 'std']" in left and settings(api, "retyped") == {"task": "classification"}


def test_a_move_that_is_refused_leaves_no_settings(api, name):
    new = api.upload(classifier())
    assert api.http.put(f"/names/{name}", json={"model_id": new, "if_model_id": ""}).status_code == 409
    assert settings(api, new) == {}


def test_damaged_settings_stop_no_move_and_are_noted(api, name):
    old = ok(api.http.get(f"/names/{name}"))["model_id"]
    (api.server.folder / "store" / "settings" / f"{old}.json").write_text("{")
    (note,) = uploaded(api, name, classifier())["notes"]
    assert "cannot be read" in note and settings(api, name) == {}
