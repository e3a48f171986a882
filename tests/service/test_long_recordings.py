import numpy as np

from litesplit.api.codec.offload import LARGE_BYTES
from tests.files import recording
from tests.graphs import scaler
from tests.service.client import ok


def test_every_window_of_a_recording_comes_back_in_a_streamed_reply(api):
    samples = np.random.default_rng(0).integers(-9999, 9999, (100, 2000))
    fields = {"task": "embedding", "sample_rate": 16000}
    file = "noise.wav", recording(samples.ravel())
    reply = api.http.post(f"/models/{api.upload(scaler(shape=(1, 2000)))}/predict", data=fields, files={"file": file})
    results = ok(reply)["results"]
    assert len(reply.content) > LARGE_BYTES
    assert [(each["input"], each["start"]) for each in results] == [("noise.wav", n / 8) for n in range(100)]
    assert np.array_equal(np.float32([each["embedding"] for each in results]), samples / 16384)
