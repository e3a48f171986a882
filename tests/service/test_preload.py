"""What `--load` does to a store's names, from one start to the next."""

import asyncio
import hashlib
import io
import json
import os
import shutil
from dataclasses import replace
from functools import partial

import pytest

from litesplit.api.service.counters import Counters, new_counters
from litesplit.api.service.preload.loader import preload
from litesplit.config import Config
from litesplit.errors import BadConfiguration
from litesplit.store.models import ModelStore
from litesplit.store.names import moved_to, rolled_back
from litesplit.workers.pool.supervisor import Supervisor
from tests.files import zipped
from tests.graphs import one_node, scaler

pytestmark = pytest.mark.xdist_group("preload")
MODELS = [scaler(factor) for factor in range(6)]
IDS = [hashlib.sha256(content).hexdigest() for content in MODELS]


class Host:
    """A store and a folder of files. Models are known by their numbers in `MODELS`."""

    def __init__(self, supervisor, folder):
        self.supervisor, self.folder = supervisor, folder
        shutil.rmtree(supervisor.config.store, ignore_errors=True)
        self.store = ModelStore(supervisor.config.store)

    def write(self, files):
        for path, model in files.items():
            (file := self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(MODELS[model] if isinstance(model, int) else model)

    def start(self, files={}, load=("",)):  # noqa: B006
        """Write the files, load, and return the model of every name but a whole bundle's."""
        self.write(files)
        self.store.prepare()
        config = replace(self.supervisor.config, load=tuple(self.folder / path for path in load))
        counters = Counters(memory := new_counters(1), 0)
        os.close(memory)
        self.warmed = asyncio.run(preload(config, self.supervisor.specs, counters))
        held = {name: self.store.naming.holder(name) for name in self.store.all_names("", 99)}
        self.bundles = [name for name, model_id in held.items() if self.store.content(model_id).startswith(b"PK")]
        return {name: IDS.index(model_id) for name, model_id in held.items() if name not in self.bundles}

    def move(self, name, model):
        """Give a name with no record of a load, as a user does, and as a release that kept no such records did."""
        self.store.add({"id": IDS[model]}, io.BytesIO(MODELS[model]))
        self.store.change_name(name, partial(moved_to, IDS[model]))

    def roll_back(self, name):
        self.store.change_name(name, rolled_back)


@pytest.fixture(scope="module")
def supervisor(tmp_path_factory):
    with Supervisor(Config(str(tmp_path_factory.mktemp("load") / "store")), []) as supervisor:
        yield supervisor


@pytest.fixture
def host(supervisor, tmp_path):
    return Host(supervisor, tmp_path)


def test_a_restart_undoes_no_rollout_and_a_replaced_file_is_served(host, caplog):
    assert host.start({"prod.tflite": 0}) == {"prod": 0}
    host.move("prod", 1)
    assert host.start() == host.start({"prod.tflite": 0}) == {"prod": 1}
    assert host.warmed == ["prod"] and f"'prod' stays on model {IDS[1]}" in caplog.text
    host.store.delete(IDS[0])
    assert host.start() == {"prod": 1}
    assert host.start({"prod.tflite": 2}) == {"prod": 2}


def test_a_restart_undoes_no_rollback_even_once_the_bad_model_is_deleted(host):
    host.start({"prod.tflite": 0})
    host.start({"prod.tflite": 1})
    host.roll_back("prod")
    assert host.start() == {"prod": 0}
    host.store.delete(IDS[1])
    assert host.start() == {"prod": 0}


def test_a_rollback_stands_against_a_file_that_was_replaced_before_it(host):
    host.start({"prod.tflite": 0})
    host.write({"prod.tflite": 1})
    host.move("prod", 1)
    host.roll_back("prod")
    assert host.start() == {"prod": 0}


def test_a_file_may_be_replaced_by_a_model_that_the_store_knows(host):
    host.start({"prod.tflite": 0, "next.tflite": 1})
    assert host.start({"prod.tflite": 1})["prod"] == 1
    assert host.start({"prod.tflite": 0})["prod"] == 0
    host.move("prod", 2)
    host.store.change_name("prod", lambda history: [history[0]._replace(at="2001-01-01T00:00:00.000Z"), *history[1:]])
    assert host.start({"prod.tflite": 1})["prod"] == 1


@pytest.mark.parametrize("where", ["another folder", "another host"])
def test_a_second_server_with_an_older_file_moves_nothing(host, monkeypatch, where):
    def second(model, number):
        folder = f"{number}" if where == "another folder" else "."
        monkeypatch.setattr("socket.gethostname", lambda: "same" if where == "another folder" else f"host-{number}")
        return host.start({f"{folder}/prod.tflite": model}, load=[folder])["prod"]

    host.move("tried", 1)
    assert [second(0, 1), second(1, 2), second(0, 1), second(0, 3), second(1, 2)] == [0, 1, 1, 1, 1]
    host.roll_back("prod")
    assert [second(1, 2), second(0, 1), second(1, 1), second(1, 4), second(2, 5)] == [0, 0, 0, 0, 2]


def test_a_file_in_a_folder_is_named_by_its_path_whatever_else_is_there(host, caplog):
    names = {"cats.model": 0, "dogs.model": 1}
    assert host.start({"cats/model.tflite": 0, "dogs/model.tflite": 1}) == names
    assert "'model' could mean" in caplog.text
    assert host.start({"birds/model.tflite": 2, "model.tflite": 3}) == names | {"birds.model": 2, "model": 3}


def test_a_short_name_stays_with_the_file_that_had_it_first(host):
    assert host.start({"cats/model.tflite": 0}) == {"cats.model": 0, "model": 0}
    assert host.start({"birds/model.tflite": 1}) == {"cats.model": 0, "model": 0, "birds.model": 1}
    assert host.start({"cats/model.tflite": 2, "birds/model.tflite": 3})["model"] == 2
    (host.folder / "cats/model.tflite").unlink()
    assert host.start({"birds/model.tflite": 4})["model"] == 2
    host.store.change_name("model", lambda _: [])
    assert host.start()["model"] == 4


def test_a_file_that_cannot_be_read_keeps_its_name_from_another(host):
    host.start({"cats/model.tflite": 0}, load=["cats"])
    assert host.start({"birds/model.tflite": 1}, load=["birds", "cats"]) == {"model": 0}
    assert host.warmed == [IDS[1], "model"]
    assert host.start({"cats/model.tflite": b"cut", "birds/model.tflite": 2}, load=["birds", "cats"]) == {"model": 0}


def test_two_named_files_that_would_share_a_name_stop_the_server(host):
    files = {"cats/model.tflite": 0, "dogs/model.tflite": 1}
    with pytest.raises(BadConfiguration, match=r"cats/model\.tflite or .*dogs/model\.tflite"):
        host.start(files, load=files)
    assert host.store.ids() == []


@pytest.mark.parametrize("stems", [("犬", "猫"), ("x" * 70 + "1", "x" * 70 + "2"), ("\udcfe", "\udcff")], ids=ascii)
def test_files_whose_names_cannot_be_kept_whole_share_none(host, stems):
    first = host.start({f"{stems[1]}.tflite": 0})
    both = host.start({f"{stems[0]}.tflite": 1})
    assert both.items() > first.items() and 1 in both.values()


def test_a_bundles_members_are_moved_and_left_one_by_one(host):
    def kit(a, b):
        return {"kit.task": zipped({"a.tflite": MODELS[a], "b.tflite": MODELS[b]})}

    host.start(kit(0, 1))
    host.move("kit.a", 2)
    assert host.start(kit(0, 3)) == {"kit.a": 2, "kit.b": 3}


def test_a_bundle_has_its_files_name_unless_a_model_beside_it_does(host):
    kit = zipped({"a.tflite": MODELS[0]})
    assert host.start({"kit.task": kit, "face.task": kit, "face.tflite": 1}) == {"kit.a": 0, "face.a": 0, "face": 1}
    assert host.bundles == ["kit"]


def test_a_file_that_cannot_run_takes_no_name_from_one_that_does(host, caplog):
    names = host.start({"prod.tflite": 0, "kit.task": zipped({"a.tflite": MODELS[1], "b.tflite": MODELS[2]})})
    broken = zipped({"a.tflite": MODELS[3], "b.tflite": one_node("FlexB")})
    assert host.start({"prod.tflite": one_node("FlexA"), "kit.task": broken}) == host.start() == names
    assert len(host.store.ids()) == 8 and "FlexA" in caplog.text and sorted(host.warmed) == sorted([*names, "kit"])
    mended = zipped({"a.tflite": MODELS[3], "b.tflite": MODELS[4]})
    assert host.start({"kit.task": mended}) == {"prod": 0, "kit.a": 3, "kit.b": 4}


def test_a_replaced_file_inherits_the_saved_settings(host):
    host.start({"prod.tflite": 0})
    host.store.save_settings(IDS[0], saved := {"task": "classification", "labels": ["cat", "dog"]})
    host.start({"prod.tflite": 1})
    assert json.loads(host.store.settings(IDS[1])) == saved


def test_moves_stand_in_a_store_with_no_record_of_loads(host):
    for name, models in {"out": (0, 1), "back": (2, 3), "replaced": (4,)}.items():
        for model in models:
            host.move(name, model)
    host.roll_back("back")
    host.store.delete(IDS[0])
    files = {"out.tflite": 0, "back.tflite": 3, "replaced.tflite": 5}
    assert host.start(files) == host.start() == {"out": 1, "back": 2, "replaced": 5}


def test_numbered_names_stay_with_their_files_in_a_store_with_no_record_of_loads(host):
    host.move("model", 0)
    host.move("model-2", 1)
    names = host.start({"cats/model.tflite": 0, "dogs/model.tflite": 1, "birds/model.tflite": 2})
    assert names == {"model": 0, "model-2": 1, "cats.model": 0, "dogs.model": 1, "birds.model": 2}
    for folder in "cats", "birds":
        shutil.rmtree(host.folder / folder)
    assert host.start({"dogs/model.tflite": 3}) == names | {"model-2": 3, "dogs.model": 3}


def test_a_name_that_may_have_been_a_missing_files_is_not_taken(host, caplog):
    host.move("model", 0)
    host.move("model-2", 1)
    assert host.start({"dogs/model.tflite": 2}) == {"model": 0, "model-2": 1, "dogs.model": 2}
    assert "'model' was given to another file" in caplog.text


def test_a_bundles_numbered_and_cut_names_follow_their_members(host):
    def kit(first, second):
        return {f"{'k' * 45}.task": zipped({"b/m.tflite": MODELS[first], "a/m.tflite": MODELS[second]})}

    for model, name in enumerate(old := [f"{'k' * 40}.m", f"{'k' * 40}.m-2"]):
        host.move(name, model)
    host.start(kit(0, 1))
    assert list(map(host.start(kit(2, 3)).get, old)) == [2, 3]


def test_a_damaged_record_of_loads_undoes_no_move(host, caplog):
    host.start({"prod.tflite": 0})
    host.move("prod", 1)
    host.store.objects.put("loads/prod", b"[]")
    assert host.start() == {"prod": 1} and "loads/prod is damaged" in caplog.text
