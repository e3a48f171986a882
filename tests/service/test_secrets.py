import pytest

from litesplit.errors import BadConfiguration
from litesplit.store.objects import open_objects


@pytest.mark.parametrize("secret", ["", " \n"])
def test_an_empty_ray_token_is_refused(monkeypatch, secret):
    from litesplit.workers.cluster.connection import connect, ray

    monkeypatch.setenv("RAY_AUTH_TOKEN", secret)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("it joined the cluster"))
    with pytest.raises(BadConfiguration, match="RAY_AUTH_TOKEN is empty"):
        connect("auto")


@pytest.mark.parametrize("secret", ["", " \n"])
def test_an_empty_key_for_the_bucket_is_refused(monkeypatch, tmp_path, secret):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "litesplit")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    with pytest.raises(BadConfiguration, match="AWS_SECRET_ACCESS_KEY is empty"):
        open_objects("s3://models")
