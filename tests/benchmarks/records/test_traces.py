import pytest

from kvrelay.benchmarks.records.traces import TraceRequest, read_trace
from kvrelay.core.errors import StartupError
from tests.support.paths import SHARED_DATA

PUBLIC_TRACE = SHARED_DATA / "traces/conversation_trace.jsonl"
LINE = '{"timestamp": 9, "input_length": 513, "output_length": 2, "hash_ids": [4, 5], "note": "é\u2028"}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_trace_is_read_as_people_save_it_and_sorted(tmp_path, encoding):
    text = f'{LINE}\r\n \r\n{{"timestamp": 0.5, "input_length": 7, "output_length": 1}}'
    (path := tmp_path / "t.jsonl").write_bytes(text.encode(encoding))
    assert read_trace(path) == [TraceRequest(0.5, 7, 1, ()), TraceRequest(9, 513, 2, (4, 5))]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"}", b"", "truncated"),
        (b'"timestamp": 9,', b"", "timestamp"),
        (b"9", b"-1", "timestamp"),
        (b"9", b"1e999", "timestamp"),
        (b"513", b'"513"', "input_length"),
        (b": 2,", b": true,", "output_length"),
        (b": 2,", b": 0,", "output_length"),
        (b"[4, 5]", b"[4, null]", "hash_ids"),
        (b"[4, 5]", b"[4, 5, 6]", "only 2 block"),
        (b"note", b"\xff", "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, old, new, cause):
    (path := tmp_path / "t.jsonl").write_bytes(f"{LINE}\n\n".encode() + LINE.encode().replace(old, new))
    with pytest.raises(StartupError, match=rf"t\.jsonl, line 3: .*{cause}"):
        read_trace(path)


def test_an_empty_trace_is_an_error(tmp_path):
    (path := tmp_path / "t.jsonl").write_text("\n")
    with pytest.raises(StartupError, match="holds no requests"):
        read_trace(path)


@pytest.mark.skipif(not PUBLIC_TRACE.exists(), reason="the public trace is absent")
def test_the_public_trace_is_read_whole():
    assert len(read_trace(PUBLIC_TRACE)) == 12031
