import os
import stat
import struct

import pytest

from litesplit.bulk.replacing import replacing, write_files
from tests.cli.command import saved


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o400, 0o666], ids=oct)
def test_a_file_keeps_its_mode_and_is_never_wider(tmp_path, monkeypatch, wanted):
    (path := saved(tmp_path / "a", b"old")).chmod(wanted)
    created, real_open = [], os.open

    def watched_open(*arguments):
        created.append(stat.S_IMODE(os.fstat(descriptor := real_open(*arguments)).st_mode))
        return descriptor

    monkeypatch.setattr(os, "open", watched_open)
    write_files({path: b"new"})
    assert (path.read_bytes(), mode(path), created) == (b"new", wanted, [wanted & 0o700])


def test_links_stay_links(tmp_path):
    (tmp_path / "real").mkdir()
    for name in "ab":
        saved(tmp_path / "real" / name, b"old").chmod(0o600)
        (tmp_path / name).symlink_to(f"real/{name}")
    write_files({tmp_path / "a": b"1", tmp_path / "b": b"2"})
    assert all((tmp_path / name).is_symlink() for name in "ab")
    found = {path.name: (path.read_bytes(), mode(path)) for path in (tmp_path / "real").iterdir()}
    assert found == {"a": (b"1", 0o600), "b": (b"2", 0o600)}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner_or_else_closes_to_the_new_group(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    (path := saved(tmp_path / "a", b"old")).chmod(0o660)
    os.chown(path, 1234, 5678)
    write_files({path: b"new"})
    assert (path.stat().st_uid, path.stat().st_gid, mode(path)) == (1234, 5678, 0o660)
    monkeypatch.setattr(os, "fchown", refuse)
    write_files({path: b"newer"})
    assert (path.stat().st_uid, mode(path)) == (0, 0o600)


def test_a_file_keeps_its_access_list_and_gains_none_from_its_folder(tmp_path):
    listed, plain, name = saved(tmp_path / "a", b""), saved(tmp_path / "b", b""), "system.posix_acl_access"
    # The owner may write, and the user 1234 may read.
    entries = (1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(listed, name, access)
    except OSError:
        pytest.skip("the file system has no access lists")
    write_files({listed: b"new"})
    os.setxattr(tmp_path, "system.posix_acl_default", access)
    write_files({plain: b"new"})
    assert os.getxattr(listed, name) == access and name not in os.listxattr(plain)


def test_a_failure_leaves_the_old_file_and_a_pipe_is_not_replaced(tmp_path):
    with pytest.raises(KeyError), replacing(path := saved(tmp_path / "a", b"old")) as file:
        file.write(b"half")
        raise KeyError
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        write_files({tmp_path / "pipe": b"new", path: b"new"})
    assert path.read_bytes() == b"old" and (tmp_path / "pipe").is_fifo() and len(list(tmp_path.iterdir())) == 2
