"""`kvrelay replay` with host and disk tiers, and with pulls from peers."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvrelay.cli.app import app

V1, V2, V3 = (Path(__file__).with_name(f"profile_v{it}.json") for it in (1, 2, 3))  # Never change these.
SOURCES = ("device", "host", "disk", "peer")
SMALL_POOL = "--prefill 0 --kv-blocks 80"
REUSABLE = pytest.approx(0.5 * 1008 / 1024)


@pytest.fixture
def replay(tmp_path):
    """Three prompts of 64 blocks, twice over. `SMALL_POOL` has lost each by the time that it comes again."""
    lines = [
        {"timestamp": 9000 * at, "input_length": 1024, "output_length": 2, "hash_ids": [at % 3, 3 + at % 3]}
        for at in range(6)
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return lambda flags, *more: CliRunner().invoke(app, ["replay", str(trace), *flags.split(), *map(str, more)])


@pytest.mark.parametrize(
    ("flags", "source"),
    [
        (f"{SMALL_POOL} --kv-host-blocks 300", "host"),
        (f"{SMALL_POOL} --kv-host-gb 1", "host"),
        (f"{SMALL_POOL} --kv-disk-gb 1", "disk"),
        ("--prefill 0 --decode 2 --router round-robin --link-gb-per-s 50", "peer"),
    ],
)
def test_hits_are_divided_by_source_in_the_json_and_the_table(replay, flags, source):
    figures = json.loads(replay(flags, "--json").stdout)
    shares = {it: figures[f"cached_{it}_ratio"] for it in SOURCES}
    assert shares[source] == sum(shares.values()) == figures["cached_token_ratio"] == REUSABLE
    heading = next(line for line in replay(flags).stdout.splitlines() if "From" in line)
    assert heading.split() == ["P:D", "From", "device", "From", source]


def test_with_only_the_devices_hits_there_is_one_table(replay):
    assert "From" not in replay("--prefill 0").stdout


@pytest.mark.parametrize(
    ("flags", "speed"),
    [
        (f"{SMALL_POOL} --kv-host-gb 1", "--host-gb-per-s"),
        (f"{SMALL_POOL} --kv-disk-gb 1 --host-gb-per-s 1e6", "--disk-gb-per-s"),
        ("--prefill 0 --decode 2 --router round-robin", "--link-gb-per-s"),
    ],
)
def test_a_fetch_takes_its_bytes_over_its_speed(replay, flags, speed):
    fast, slow = (json.loads(replay(flags, speed, it, "--json").stdout)["ttft_mean_ms"] for it in (1e6, 100))
    assert slow - fast == pytest.approx(0.5 * 1008 * 131072 / 100e6, rel=0.02)


def test_a_tokens_size_comes_from_the_profile_unless_it_is_given(replay):
    def cached(*more):
        result = replay(f"{SMALL_POOL} --json --kv-host-gb 0.2 --profile", *more)
        return json.loads(result.stdout)["cached_token_ratio"]

    assert cached(V3) == cached(V1, "--kv-token-bytes", 62500) == REUSABLE
    assert cached(V3, "--kv-token-bytes", 10**6) < 0.1


def test_an_older_profile_takes_a_size_in_blocks_with_a_warning(replay):
    result = replay(f"{SMALL_POOL} --kv-host-blocks 300 --profile", V1)
    assert result.exit_code == 0 and "From host" in result.stdout and "Give --kv-token-bytes" in result.stderr
    assert "warning" not in replay("--profile", V1).stderr


def test_profiles_whose_tokens_differ_in_size_are_refused(replay, tmp_path):
    (other := tmp_path / "other.json").write_text(json.dumps(json.loads(V3.read_text()) | {"token_bytes": 1}))
    result = replay("--prefill-tensor-parallel-size 2 --profile", V3, "--prefill-profile", other)
    assert result.exit_code == 1 and "differ in `token_bytes`" in result.stderr


@pytest.mark.parametrize(
    ("flags", "profile", "words"),
    [
        ("--kv-host-gb 1 --kv-host-blocks 4", None, "Give one of them"),
        ("--kv-host-gb 0.001", None, "--kv-host-gb 0.001 is less than the 2,097,152 bytes"),
        ("--kv-disk-gb 1e-12", None, "--kv-disk-gb 1e-12 is less than"),
        ("--kv-host-blocks 1000000000", None, "--kv-host-blocks gives each worker 1,000,000,000 blocks"),
        ("--kv-host-gb 1000 --kv-token-bytes 1", None, "a replay takes at most"),
        ("--kv-host-gb 0 --host-gb-per-s 3", None, "--host-gb-per-s has no effect"),
        ("--kv-host-gb 1 --disk-gb-per-s 3", None, "--disk-gb-per-s has no effect"),
        ("--kv-token-bytes 9", None, "--kv-token-bytes has no effect"),
        (f"--kv-host-gb 1 --kv-token-bytes {10**400}", None, "Bad value for --kv-token-bytes"),
        ("--link-gb-per-s 0", None, "Bad value for --link-gb-per-s"),
        ("--link-gb-per-s nan", None, "Bad value for --link-gb-per-s"),
        ("--kv-host-gb 1", V1, "--kv-host-gb needs a token's KV size"),
        ("--kv-disk-gb 1", V2, "Give --kv-token-bytes"),
        ("--link-gb-per-s 1", V2, "--link-gb-per-s needs a token's KV size"),
        ("--kv-disk-gb 0.001 --kv-token-bytes 10000", V2, "less than the 1,680,000 bytes"),  # With a recurrent state.
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_mistake_is_one_line_that_names_it(replay, flags, profile, words):
    result = replay(flags, *(("--profile", profile) if profile else ()))
    assert result.exit_code == 1 and words in result.stderr and result.stderr.count("\n") == 1
