import json
import os
import signal
from hashlib import sha256

import numpy as np
import pytest

import litesplit
from tests.bundles import first_hand, gestures, hands
from tests.cli.command import saved
from tests.cli.in_process import in_process
from tests.files import picture, zipped
from tests.graphs import scaler
from tests.service.client import at_once, ok, own_server, refused
from tests.task_models import colours
from tests.videos import plain, video
from tools.local_server import wait_for

FRAMES = plain(*[(230, 230, 0)] * 20, size=(64, 64))
PHOTO = picture(FRAMES[0])


def predict(api, reference, *contents, **fields):
    files = [("file", (str(position), content)) for position, content in enumerate(contents)]
    return api.http.post(f"/models/{reference}/predict", files=files, data=fields)


def thumbs(results):
    return [[hand["keypoints"][4] for hand in result["detections"]] for result in results]


def step(api, reference, sequence, content=PHOTO, **fields):
    return predict(api, reference, content, sequence_id=sequence, **fields)


def test_a_bundle_is_a_model_beside_its_members(api):
    reply = ok(api.http.post("/models", content=gestures(), params={"name": "waves"}))
    assert (reply["names"], reply["task"], reply["landmarks"], reply["runnable"]) == (
        ["waves"],
        "landmarks",
        "hand",
        True,
    )
    assert reply["members"] == [{"path": each["path"], "id": each["id"]} for each in reply["models"]]
    assert "waves.hand_detector" in reply["models"][0]["names"]
    assert ok(api.http.get("/models/waves"))["id"] == reply["id"]
    assert api.http.get("/models/waves/content").content == gestures()
    found = ok(predict(api, "waves", PHOTO, top_k=2))
    points = [[[x[axis] for axis in "xyz"] for x in hand["keypoints"]] for hand in found["results"][0]["detections"]]
    assert np.allclose(points, [first_hand(64, palm) for palm in (0, 6)], atol=2e-3)
    assert (found["model_id"], found["task"], found["execution"]["batch_size"]) == (reply["id"], "landmarks", 2)
    assert [each["backend"] for each in found["execution"]["partitions"]] == ["torch"] * 5
    for route in "partitions", "advice":
        report = ok(api.http.get(f"/models/waves/{route}"))
        assert [(each["path"], each["model_id"]) for each in report["models"]] == [
            tuple(x.values()) for x in reply["members"]
        ]
    for refusal in api.infer("waves", {}), api.http.post("/models/waves/fix"), api.http.post("/models/waves/compare"):
        refused(refusal, 422, "unknown_signature", "no tensors of its own", "hand_detector")
    assert "no tensors of its own" in api.http.get("/v2/models/waves").json()["error"]


@pytest.mark.vulkan
def test_verify_reports_each_member_and_refuses_one_input_for_all(api):
    model_id = api.upload(zipped({"twice.tflite": scaler(2), "thrice.tflite": scaler(3)}))
    report = ok(api.http.post(f"/models/{model_id}/verify"))
    assert (report["model_id"], report["compiles"], report["whole"], report["agrees"]) == (model_id, True, True, True)
    assert [(each["path"], each["model_id"], each["agrees"]) for each in report["models"]] == [
        (path, sha256(scaler(factor)).hexdigest(), True) for path, factor in (("twice.tflite", 2), ("thrice.tflite", 3))
    ]
    refusal = api.http.post(f"/models/{model_id}/verify", json={"inputs": {"x": [[1, 2]]}})
    refused(refusal, 422, "unknown_signature", "no tensors of its own")


@pytest.mark.parametrize("content", [gestures(), colours()], ids=["bundle", "classifier"])
def test_the_three_ways_in_agree(api, content, tmp_path):
    inputs = [video(FRAMES), PHOTO, b"junk", video(FRAMES[:3], "webm")]
    served = ok(predict(api, api.upload(content), *inputs, target="cpu"))["results"]
    paths = [saved(tmp_path / str(position), each) for position, each in enumerate(inputs)]
    printed = in_process("predict", saved(tmp_path / "m", content), *paths, "--target", "cpu", status=1).stdout
    called = json.loads(litesplit.to_json(litesplit.load(content, "cpu").predict(inputs).results))
    assert served == called == list(map(json.loads, printed.splitlines()))
    assert len(served) == 25


def test_requests_whose_crops_the_worker_cuts_get_what_a_decoder_would_have_cut(api):
    model_id = api.upload(hands())
    rng = np.random.default_rng(0)
    # The last is too large to be sent whole.
    sizes = (40, 64), (64, 40), (300, 200), (1100, 1000)
    photos = [picture(rng.integers(150, 256, (*size, 3), np.uint8)) for size in sizes]

    def scores(photo, target):
        """A hand's score and its handedness are the means of its crop's green and red."""
        reply = ok(predict(api, model_id, photo, top_k=2, target=target))
        (backend,) = {each["backend"] for each in reply["execution"]["partitions"]}
        return backend, [(hand["score"], hand["handedness"]) for hand in reply["results"][0]["detections"]]

    for photo, (backend, found) in zip(3 * photos, at_once(lambda x: scores(x, "torch"), 3 * photos), strict=True):
        assert (backend, len(found)) == ("torch", 2)
        assert np.allclose(found, scores(photo, "cpu")[1], rtol=0, atol=2e-6)


def test_a_cameras_frames_are_tracked_one_request_at_a_time(api):
    model_id = api.upload(hands())
    wanted = thumbs(ok(predict(api, model_id, video(FRAMES[:4]), target="cpu"))["results"])

    def camera(name):
        replies = [step(api, model_id, name, sequence_start=True, target="cpu", timestamp=5)]
        assert ok(step(api, model_id, name, b"junk"))["results"][0]["code"] == "unreadable_file"
        refused(step(api, model_id, name, timestamp=4), 400, "malformed_request", "later than")
        refused(step(api, model_id, name, target="torch"), 409, "sequence_conflict")
        refused(predict(api, model_id, PHOTO, PHOTO, sequence_id=name), 422, "input_mismatch", "one picture")
        replies += [step(api, model_id, name, sequence_end=is_last) for is_last in (False, False, True)]
        refused(step(api, model_id, name), 404, "unknown_sequence")
        assert {ok(reply)["execution"]["target"] for reply in replies} == {"cpu"}
        return [ok(reply)["results"][0] for reply in replies]

    for results in at_once(camera, "abcd"):
        assert thumbs(results) == wanted and wanted[0] != wanted[1]
        assert [each["frame"] for each in results] == [0, 1, 2, 3]
    refused(step(api, api.upload(colours()), "a", sequence_start=True), 422, "input_mismatch", "Only a bundle")
    refused(predict(api, model_id, PHOTO, timestamp=1), 400, "malformed_request", "sequence_id")


def test_steps_that_arrive_together_each_follow_another(api):
    model_id = api.upload(hands())
    ok(step(api, model_id, "crowd", sequence_start=True))
    replies = at_once(lambda _: ok(step(api, model_id, "crowd")), range(6))
    assert sorted(reply["results"][0]["frame"] for reply in replies) == [1, 2, 3, 4, 5, 6]


def test_a_name_moves_between_bundles_with_its_settings_and_leaves_open_sequences(api):
    first, second = (api.upload(hands(**{"note.txt": text})) for text in ("first", "second"))
    ok(api.http.put("/names/hands-live", json={"model_id": first}))
    ok(api.http.put("/models/hands-live/settings", json={"top_k": 2}))
    refused(api.http.put("/models/hands-live/settings", json={"task": "detection"}), 422, "unknown_task")
    ok(step(api, "hands-live", "moving", sequence_start=True))
    ok(api.http.put("/names/hands-live", json={"model_id": second}))
    moved = ok(predict(api, "hands-live", PHOTO))
    assert (moved["model_id"], moved["sources"]["top_k"], len(moved["results"][0]["detections"])) == (
        second,
        "saved",
        2,
    )
    assert ok(step(api, "hands-live", "moving"))["model_id"] == first
    plain_model = {"model_id": api.upload(scaler())}
    refused(api.http.put("/names/hands-live", json=plain_model), 409, "incompatible_model", "was a hand landmarker")


def test_an_unknown_bundle_is_refused_and_its_members_run(api):
    reply = ok(api.http.post("/models", content=zipped({"colours.tflite": colours()}), params={"name": "odd"}))
    assert (reply["runnable"], reply["task"]) == (False, None)
    refused(predict(api, "odd", PHOTO), 422, "model_not_runnable", "unknown kind", "colours.tflite")
    assert ok(predict(api, "odd.colours", PHOTO))["results"][0]["classes"]


def test_a_loaded_bundle_is_warm_and_outlasts_its_members_deletion_and_its_processes(tmp_path):
    # It is larger than a file's buffer.
    content = hands(**{"notes.bin": np.random.default_rng(0).bytes(100_000)})
    with own_server("--load", saved(tmp_path / "hands.task", content)) as api:
        assert api.upload(content) == ok(api.http.get("/names/hands"))["model_id"] == sha256(content).hexdigest()
        members = [each["id"] for each in ok(api.http.get("/models/hands"))["members"]]
        (worker,) = (each for each in ok(api.http.get("/workers")) if each["role"] == "inference")
        assert sorted(worker["models"]) == sorted(members)
        assert api.http.delete(f"/models/{members[0]}").status_code == 204
        wanted = ok(step(api, "hands", "a", sequence_start=True))["results"]
        assert thumbs(wanted) == thumbs(ok(predict(api, "hands", PHOTO))["results"]) != [[]]
        os.kill(*api.pids("decoder"), signal.SIGKILL)
        assert ok(step(api, "hands", "a"))["results"][0]["frame"] == 1
        os.kill(worker["pid"], signal.SIGKILL)
        wait_for(lambda: api.pids() not in ([None], [worker["pid"]]))
        refused(step(api, "hands", "a"), 409, "sequence_lost")
