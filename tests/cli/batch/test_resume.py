"""The output file, across kills, edits and mistakes."""

import os
import pty
import resource
import signal

import pytest

from kvrelay.cli.batch import job
from tests.cli.batch.jobs import OK, line, numbered, refusal
from tests.cli.scripted import kvrelay
from tests.support.clients import wait_for


def hold_from(server, first):
    server.answer = lambda body: OK if int(body["prompt"][1:]) < first else server.hold()


def test_a_run_that_is_killed_again_and_again_gives_each_line_once(cluster, files):
    files.write(numbered(400))
    for count in (20, 120):
        with files.start(cluster, "--max-concurrency=8") as process:
            wait_for(lambda count=count: files.count() >= count)
            process.kill()
    kept = files.output.read_bytes()
    files.run(cluster)
    files.assert_each_succeeded_once(400)
    assert files.output.read_bytes().startswith(kept[: kept.rindex(b"\n")])


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130)])
def test_a_second_run_is_refused_until_the_first_is_stopped_and_then_sends_only_the_rest(server, files, number, status):
    files.write(numbered(10))
    hold_from(server, 6)
    with files.start(server) as first:
        try:
            wait_for(lambda: files.count() == 6 and len(server.bodies) == 10)
            assert "Another kvrelay batch is writing" in files.run(server, status=1).stderr
        finally:
            first.send_signal(number)
        summary, errors = first.communicate()
    assert first.returncode == status
    if number != signal.SIGKILL:
        assert "6 succeeded, 0 failed, 4 left" in summary and errors.endswith("The same command resumes the run.\n")
    server.released.set()
    summary = files.run(server).stdout
    assert sorted(server.prompts()[10:]) == ["r6", "r7", "r8", "r9"]
    assert "10 succeeded" in summary and "30 prompt (0% cached), 20 output" in summary
    files.assert_each_succeeded_once(10)


def test_an_output_cut_anywhere_resumes_to_the_same_results(server, files):
    files.write([line("a"), "junk", line("a"), "junk", line("a"), '{"body": {}}', '{"body": {}}', line("é")])
    files.run(server, "--max-concurrency", 1, status=3)
    whole = files.output.read_bytes()
    assert len({result["id"] for result in files.results()}) == 8
    ends = [at for at, byte in enumerate(whole) if byte == 10]
    cuts = [whole[:at] for at in (1, 10, 30, 60, whole.index("é".encode()) + 1, *ends, *(end + 1 for end in ends))]
    for cut in [*cuts, whole[: ends[2] + 9] + bytes(500), whole[: ends[2] + 1] + bytes(500)]:
        files.output.write_bytes(cut)
        files.run(server, "--max-concurrency", 1, status=3)
        assert files.output.read_bytes() == whole


def test_lines_may_be_added_and_moved_between_runs(server, files):
    files.write(numbered(3))
    files.run(server)
    files.write(numbered(5)[::-1])
    files.run(server)
    files.assert_each_succeeded_once(5)
    assert len(server.bodies) == 5


def test_a_finished_job_needs_no_server(server, files, dead_url):
    files.write(numbered(2))
    files.run(server)
    assert "2 succeeded" in files.run(dead_url).stdout


@pytest.mark.parametrize("flags", [(), ("--retry-failed",)])
def test_a_file_that_is_not_this_inputs_output_is_left_as_it_is(server, files, flags):
    def output_of(lines, status=0):
        files.write(lines)
        files.run(server, status=status)
        content = files.output.read_bytes()
        files.output.unlink()
        return content

    other, failures, own = output_of([line("r0", prompt="other")]), output_of(["junk"], 3), output_of(numbered(2))
    server.bodies.clear()
    texts = [b"notes", b"a,b\n1,2\n", bytes(64), b'{"id": 1}', b'{"id":"batch_req_x"}\n', files.source.read_bytes()]
    for content in [*texts, other, other[:70], failures, own + own, own + b"notes", own[:70] + b"\n" + own]:
        files.output.write_bytes(content)
        assert "The file is unchanged" in files.run(server, *flags, status=1).stderr
        assert files.output.read_bytes() == content
    assert server.bodies == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("in.jsonl", "it is the input"),
        ("soft", "it is the input"),
        ("hard", "it is the input"),
        (".", "a folder"),
        ("gone/out", "no folder"),
        ("pipe", "not a regular file"),
        ("-", "must be a file"),
    ],
)
def test_an_output_that_cannot_hold_results_is_refused(server, files, tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    files.write(numbered(1))
    (tmp_path / "soft").symlink_to(files.source)
    (tmp_path / "hard").hardlink_to(files.source)
    os.mkfifo("pipe")
    result = kvrelay("batch", files.source, name, "--url", server.url)
    assert result.exit_code == 1 and cause in result.stderr
    assert files.source.read_text() == f"{line('r0')}\n"


def test_retry_failed_replaces_the_failures_and_takes_mended_lines(server, files, tmp_path):
    files.write([line("r0"), line("r1"), line("r2")[:-1]])
    server.answer = lambda body: refusal(400) if body["prompt"] == "r1" else OK
    files.run(server, status=3)
    server.answer = lambda body: OK
    files.output.chmod(0o640)
    files.write(numbered(3))
    assert "pass --retry-failed" in files.run(server, status=1).stderr
    files.run(server, "--retry-failed")
    files.assert_each_succeeded_once(3)
    assert sorted(server.prompts()) == ["r0", "r1", "r1", "r2"]
    assert files.output.stat().st_mode & 0o777 == 0o640 and len(list(tmp_path.iterdir())) == 2


def test_a_disk_with_no_room_stops_the_run_with_whole_lines(server, files):
    files.write(numbered(20))
    hold_from(server, 0)
    with files.start(server) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
        server.released.set()
        _, errors = process.communicate()
    assert process.returncode == 1
    assert errors.endswith(f"Cannot write {files.output}: File too large. The same command resumes the run.\n")
    assert 0 < len(files.results()) < 20
    files.run(server)
    files.assert_each_succeeded_once(20)


def test_an_output_that_is_deleted_during_the_run_stops_it(server, files, monkeypatch):
    monkeypatch.setattr(job, "_TICK_S", 0.01)
    files.write(numbered(1))
    server.answer = lambda body: files.output.unlink() or server.hold()
    assert "deleted or replaced during the run" in files.run(server, status=1).stderr


def test_a_terminal_shows_the_count_as_it_grows(server, files):
    files.write(numbered(10))
    hold_from(server, 6)
    ours, theirs = pty.openpty()
    with files.start(server, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        try:
            while b"6/10 lines, 0 failed, 4 open" not in shown:
                shown += os.read(ours, 4096)
        finally:
            server.released.set()
        assert "10 succeeded" in process.communicate()[0]
    os.close(ours)
