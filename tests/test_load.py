import pytest

from benchmarks import load
from benchmarks.load import Post, Spread


def test_a_spread_gives_each_address_an_equal_share_and_adds_their_rates(monkeypatch):
    shares = {}
    monkeypatch.setattr(load, "_wrk", lambda post, clients, seconds: shares.setdefault(post.url, clients) * 10)
    monkeypatch.setattr(Post, "send", lambda _: None)
    spread = Spread([Post("a", b""), Post("b", b"")])
    assert (spread.per_second(8, 1), shares) == (80, {"a": 4, "b": 4})
    with pytest.raises(AssertionError, match="evenly"):
        spread.per_second(7, 1)
