import hashlib
import io

import numpy as np
import pytest
from PIL import Image

from tests.files import npy, picture, recording, zipped
from tests.graphs import GraphBuilder, packed, scaler
from tests.service.client import ok, refused
from tests.task_models import (
    WORDS,
    answering,
    channel_means,
    colours,
    loudness,
    passing,
    regex_embedder,
    two_boxes,
    word_lookups,
)

GREEN, WIDE = picture(np.full((6, 10, 3), [0, 255, 0])), picture(np.zeros((100, 200, 3)))


def predict(api, model, *contents, files=(), **fields):
    parts = [("file", (f"été {i}.bin", content)) for i, content in enumerate(contents)]
    return api.http.post(f"/models/{model}/predict", data=fields, files=[*parts, *files])


def stored(api, folder, model):
    return api.server.folder / "store" / folder / f"{model}.json"


@pytest.fixture
def bare(api, request):
    """A classifier with no metadata, whose bytes and therefore settings no other test shares."""
    content = packed(channel_means(), description=request.node.name)
    return api.upload(content), content


def test_a_photo_gives_labelled_boxes_and_a_bad_file_its_own_error(api):
    model = api.upload(two_boxes(), name="two-boxes")
    reply = ok(predict(api, "two-boxes", b"<html>", WIDE, b"", threshold=0.7, sample_rate=1))
    assert (reply["model_id"], reply["task"], reply["unused"]) == (model, "detection", ["sample_rate"])
    assert reply["settings"] == {"threshold": 0.7, "mean": [0], "std": [255], "resize": "stretch", "antialias": False}
    dog = {"index": 1, "label": "dog", "score": pytest.approx(0.9), "box": [50, 25, 100, 50]}
    assert reply["results"][1] == {"input": "été 1.bin", "detections": [dog]}
    assert [each.get("code") for each in reply["results"]] == ["unreadable_file", None, "unreadable_file"]
    assert reply["execution"]["partitions"][0]["backend"] == "torch"


def test_a_model_shows_its_task_and_metadata(api):
    shown = ok(api.http.get(f"/models/{api.upload(colours())}"))
    assert (shown["task"], shown["takes"]) == ("classification", "image")
    wanted = {"name": "Colours", "author": "Zoë", "license": "MIT", "std": [255], "labels": ["red", "green", "blue"]}
    assert shown["metadata"].items() >= wanted.items()


def test_very_long_labels_are_used_and_not_shown(api):
    model = api.upload(zipped({"labels.txt": "r\ng\n" + "b" * 600_000}, packed(channel_means())))
    assert ok(api.http.get(f"/models/{model}"))["metadata"]["labels"] is None
    assert ok(predict(api, model, GREEN, mean=0, std=255, top_k=1))["results"][0]["classes"][0]["label"] == "g"


def test_saved_settings_lie_between_the_request_and_the_defaults(api, bare):
    (model, content), saved = bare, {"top_k": 2, "labels": ["r", "=g", "b"], "mean": [0], "std": [255]}
    path = f"/models/{model}/settings"
    refused(predict(api, model, GREEN), 422, "invalid_settings", "mean and std")
    assert ok(api.http.get(path)) == {}
    assert ok(api.http.put(path, json=saved | {"std": 255})) == saved
    api.upload(content)
    reply = ok(predict(api, model, GREEN, top_k=1))
    assert [each["label"] for each in reply["results"][0]["classes"]] == ["=g"]
    wanted = {"top_k": "request", "labels": "saved", "mean": "saved", "resize": "default"}
    assert reply["sources"].items() >= wanted.items()
    assert ok(api.http.get(path)) == saved
    assert ok(api.http.put(path, json={})) == {}
    refused(predict(api, model, GREEN), 422, "invalid_settings")


def test_settings_are_saved_from_a_form_with_a_file_of_labels(api, bare):
    path, labels = f"/models/{bare[0]}/settings", {"labels": ("labels.txt", "2 b\r\n0 é\r\n1 g".encode("utf-16"))}
    saved = {"top_k": 2, "labels": ["é", "g", "b"]}
    assert ok(api.http.put(path, data={"settings": '{"top_k": 2}'}, files=labels)) == saved
    refused(api.http.put(path, data={"top_k": "2"}, files=labels), 400, "malformed_request", "top_k")
    refused(api.http.put(path, files={"labels": (None, "labels.txt")}), 400, "malformed_request", "labels=@")
    refused(api.http.put(path, files={"labels": ("empty.txt", b"")}), 422, "unreadable_file", "no text")
    assert ok(api.http.get(path)) == saved


def test_settings_that_do_not_fit_change_nothing(api, bare):
    path = f"/models/{bare[0]}/settings"
    ok(api.http.put(path, json={"top_k": 2}))
    refused(api.http.put(path, json={"labels": ["r", "", "g", "b"]}), 422, "invalid_settings", "4 entries", "3 classes")
    refused(api.http.put(path, json={"task": "detection"}), 422, "unknown_task", "classification")
    refused(api.http.put(path, json={"topk": 1}), 400, "malformed_request", "topk")
    refused(api.http.put(path, json={"top_k": 0}), 400, "malformed_request", "top_k")
    refused(api.http.put(path, content=b"top_k=1"), 400, "malformed_request", "JSON")
    assert ok(api.http.get(path)) == {"top_k": 2}
    refused(api.http.put(f"/models/{hashlib.sha256().hexdigest()}/settings", json={}), 404, "unknown_model")


def test_settings_may_leave_an_untold_task_to_each_request(api):
    model = api.upload(packed(channel_means("ABS")))
    ok(api.http.put(f"/models/{model}/settings", json={"mean": 0, "std": 255}))
    refused(predict(api, model, GREEN), 422, "unknown_task", "classification or embedding")
    assert ok(predict(api, model, GREEN, task="embedding"))["results"][0]["embedding"] == [0, 1, 0]


def test_damaged_settings_are_an_error_until_they_are_saved_again(api, bare):
    (file := stored(api, "settings", model := bare[0])).parent.mkdir(exist_ok=True)
    file.write_text('{"mean": [0], "st')
    refused(predict(api, model, GREEN), 409, "damaged_model", "save them again")
    ok(api.http.put(f"/models/{model}/settings", json={"mean": 0, "std": 255}))
    assert ok(predict(api, model, GREEN))["results"][0]["classes"][0]["index"] == 1


def test_labels_come_as_a_file_and_blank_fields_count_as_none(api):
    labels = [("labels", ("labels.txt", "\ufeffrouge\r\nvert\r\nbleu\r\n".encode()))]
    reply = ok(predict(api, api.upload(colours()), GREEN, files=labels, text="", top_k="", mean="0, 0, 0", std="255"))
    assert [result["classes"][0]["label"] for result in reply["results"]] == ["vert"]


def test_texts_keep_their_order_as_fields_or_files(api):
    texts = [("text", (None, text)) for text in ["good", "it's"] * 40]
    results = ok(predict(api, api.upload(regex_embedder()), "it's".encode("utf-16"), files=texts))["results"]
    assert [each["embedding"][1] for each in results] == [4, *[3, 4] * 40]


def test_a_blank_text_keeps_its_place_beside_a_file(api):
    texts = [("text", (None, text)) for text in ("", "good " * 9)]
    results = ok(predict(api, api.upload(regex_embedder()), b"it's", files=texts))["results"]
    assert [(each["embedding"][1], each.get("truncated")) for each in results] == [(4, None), (0, None), (3, True)]


def test_a_vocabulary_is_sent_or_saved_and_each_line_is_scored(api):
    model, words = (
        api.upload(word_lookups("ids", description="its settings are saved by a form")),
        [("vocabulary", ("words.txt", WORDS))],
    )
    refused(predict(api, model, b"good", task="embedding"), 422, "invalid_settings", "vocabulary")
    sent = ok(predict(api, model, b"good\nit's\n" * 100, files=words, task="embedding", lines=True))
    assert [(each["line"], each["embedding"][1]) for each in sent["results"]] == list(enumerate([3, 4] * 100, 1))
    assert (sent["settings"], sent["sources"]["vocabulary"]) == ({"lines": True}, "request")
    ok(api.http.put(f"/models/{model}/settings", data={"settings": '{"task": "embedding"}'}, files=words))
    assert ok(predict(api, model, b"good"))["results"][0]["embedding"] == [1, 3, 0, 0, 0, 0]


def test_a_reply_lists_no_setting_that_an_array_passed_by(api, bare):
    array = npy(np.ones((1, 4, 4, 3), np.float32))
    ok(api.http.put(f"/models/{bare[0]}/settings", json={"mean": 0, "std": 255}))
    reply = ok(predict(api, bare[0], array))
    assert (reply["settings"], reply["unused"]) == ({"top_k": 5}, ["mean", "std"])
    for contents in [GREEN, *[array] * 200], [*[array] * 200, GREEN]:
        reply = ok(predict(api, bare[0], *contents))
        assert (reply["settings"]["std"], reply["unused"]) == ([255], [])


def test_a_model_that_fits_no_task_keeps_the_settings_for_its_inputs(api):
    model = api.upload(packed(answering(np.zeros((2, 5, 7)))))
    path = f"/models/{model}/settings"
    refused(api.http.put(path, json={"mean": [0, 0], "std": 1}), 422, "invalid_settings", "3 channel")
    refused(api.http.put(path, json={"task": "detection"}), 422, "unknown_task")
    refused(api.send(model, GREEN), 422, "input_mismatch", "mean and std")
    ok(api.http.put(path, json={"mean": 0, "std": 255}))
    ok(api.send(model, GREEN))


def test_white_and_anchors_are_read_from_a_form(api):
    Image.fromarray(np.full((4, 4), 819, np.uint16)).save(deep := io.BytesIO(), "PNG")
    model = api.upload(packed(channel_means("ABS")))
    fields = {"task": "embedding", "mean": 0, "std": 255}
    assert "set white" in ok(predict(api, model, deep.getvalue(), **fields))["results"][0]["error"]
    reply = ok(predict(api, model, deep.getvalue(), white=4095, anchors="8, 16", **fields))
    assert reply["results"][0]["embedding"] == pytest.approx([0.2] * 3) and reply["unused"] == ["anchors"]
    (output,) = ok(api.send(model, deep.getvalue(), mean=0, std=255, white=4095))["outputs"].values()
    assert output["data"] == [pytest.approx([0.2] * 3)]


def test_a_recording_has_times(api):
    results = ok(predict(api, api.upload(loudness()), recording([9000] * 6000, 8000), sample_rate=8000))["results"]
    assert [(each["start"], each["end"], each["classes"][0]["label"]) for each in results] == [
        (0, 0.5, "up"),
        (0.5, 0.75, "up"),
    ]


def test_further_inputs_come_by_name_or_in_an_npz(api):
    model, shift = api.upload(packed(passing((1, 2), "shift"))), [("shift", ("s.npy", npy([10.0])))]
    contents = npy([1.0, 2]), zipped({"x.npy": npy([1.0, 2]), "shift.npy": npy([20.0])})
    results = ok(predict(api, model, *contents, files=shift, task="embedding"))["results"]
    assert [each["embedding"] for each in results] == [[11, 12], [21, 22]]


def test_a_malformed_request_says_what_to_send(api):
    model = api.upload(scaler())
    refused(api.http.post(f"/models/{model}/predict", json={"file": "a.jpg"}), 400, "malformed_request", "-F file=@")
    refused(predict(api, model, files=[("image", ("a.png", GREEN))]), 400, "malformed_request", "'image'")
    refused(predict(api, model, files=[("file", (None, "a.png"))]), 400, "malformed_request", "put @")
    refused(predict(api, model, GREEN, treshold=1), 400, "malformed_request", "treshold")
    refused(predict(api, model, GREEN, task="ocr"), 400, "malformed_request", "classification")
    refused(predict(api, "absent", GREEN), 404, "unknown_model")


GIVEN = {"mean": 9, "std": 3, "resize": "crop", "antialias": True, "half_pixel": False}


def test_a_photo_gives_the_same_numbers_by_predict_and_by_infer(api):
    net = GraphBuilder()
    flat = net.op("RESHAPE", net.input((1, 4, 4, 3)), net.constant([1, 48], "int32"), shape=(1, 48))
    model = api.upload(packed(net.graph(flat), description="the same numbers"))
    photo = picture(np.random.default_rng(0).integers(0, 256, (37, 50, 3)), "JPEG")

    def numbers(**fields):
        (result,) = ok(predict(api, model, photo, task="embedding", **fields))["results"]
        (output,) = ok(api.send(model, photo, **fields))["outputs"].values()
        assert np.array_equal(np.float32(result["embedding"]), np.float32(output["data"][0]))
        return tuple(output["data"][0])

    scaling = {"mean": 0, "std": 255}
    each_alone = [numbers(**scaling | {name: value}) for name, value in GIVEN.items()]
    default, given = numbers(**scaling), numbers(**GIVEN)
    assert len({default, given, *each_alone}) == 2 + len(GIVEN)
    ok(api.http.put(f"/models/{model}/settings", json=GIVEN))
    assert numbers() == given
    assert numbers(**scaling, resize="stretch", antialias=False, half_pixel=True) == default
    assert numbers(mean=0) != given


@pytest.mark.parametrize("fields", [{"std": "0.5"}, {"mean": "1,x"}, {"half_pixel": "2"}, {"hop": "0"}], ids=str)
def test_a_bad_setting_gets_the_same_error_from_every_route(api, fields):
    model = api.upload(colours())
    routes = [f"/models/{model}/{route}" for route in ("predict", "compare", "verify", "fix")]
    replies = [
        api.send(model, GREEN, **fields),
        *(api.http.post(r, data=fields, files={"file": GREEN}) for r in routes),
    ]
    refused(replies[0], 400, "malformed_request", *fields)
    assert len({reply.text for reply in replies}) == 1
