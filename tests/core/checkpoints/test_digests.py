import os

import pytest

from kvrelay.core.checkpoints import digests


@pytest.mark.parametrize("place", [0, 1023, 1024, 4095, 4096, 9999])
def test_one_changed_byte_shows_although_the_size_and_the_time_are_the_same(tmp_path, monkeypatch, place):
    monkeypatch.setattr(digests, "_PIECE_BYTES", 4096)
    monkeypatch.setattr(digests, "_READ_BYTES", 1024)
    content = bytearray(10_000)
    for name in "ab":
        (tmp_path / name).write_bytes(content)
    before, facts = digests.digest_files(tmp_path, "ab"), (tmp_path / "b").stat()
    content[place] = 1
    (tmp_path / "b").write_bytes(content)
    os.utime(tmp_path / "b", ns=(facts.st_atime_ns, facts.st_mtime_ns))
    after = digests.digest_files(tmp_path, "ab")
    assert before["a"] == before["b"] == after["a"] != after["b"]
