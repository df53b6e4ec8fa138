import sys

import pytest

from kvrelay.deploy.runtime import log_space

KEPT = 2**18


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux makes holes")
def test_a_log_takes_bounded_room_and_its_reader_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(log_space, "_KEPT_BYTES", KEPT)
    path, other = tmp_path / "worker-1.err", tmp_path / "raylet.err"
    other.write_bytes(untouched := b"x" * 3 * KEPT)
    with path.open("ab", buffering=0) as writer, path.open("rb") as reader:
        for number in range(40):
            writer.write(lines := b"line %d\n" % number * 10_000)
            log_space.free_old_lines(tmp_path)
            assert reader.read() == lines
    assert path.stat().st_blocks * 512 < 3 * KEPT < path.stat().st_size / 3
    assert b"\0" not in path.read_bytes()[-KEPT:] and other.read_bytes() == untouched
