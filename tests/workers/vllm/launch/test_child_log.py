"""`ChildLog` on what real vLLM printed."""

import re
from itertools import groupby

import pytest

from kvrelay.workers.vllm.launch.child_log import ChildLog
from tests.workers.vllm import recording
from tests.workers.vllm.script import FAILED_STARTS

SILENT = "one of its processes died without an error, which usually means that memory ran out"
CAUSES = {
    "unknown-argument": "unrecognized arguments: --enforce-eagre",
    "bad-value": "max_logprobs Input should be greater than or equal to -1",
    "too-long": r"User-specified max_model_len \(100000\) is greater than the derived .*8192.* out-of-bounds error\.",
    "too-little-memory": r"ValueError: To serve at least one request .* KV cache is needed.* for more details\.",
    "corrupt-weights": "MemoryError in parse_safetensors_file_metadata",
    "truncated-weights": "SafetensorError: Error while deserializing header: incomplete metadata, .* covered",
    "killed-while-loading": SILENT,
    "unknown-architecture": r"Model architectures \['TideForCausalLM'\] are not supported for now\.",
    "unknown-model-type": r"The checkpoint you are trying to load has model type `tide` .* is out of date\.",
}


def lines_of(name):
    return recording.read(f"{name}.log").splitlines(keepends=True)


def reading(lines, log=None):
    log = log or ChildLog()
    for line in lines:
        log.take(line)
    return log


@pytest.mark.parametrize("name", FAILED_STARTS)
def test_a_failed_start_is_told_by_its_root_cause_alone(name):
    assert re.fullmatch(CAUSES[name], reading(lines_of(name)).cause())


def test_the_stages_of_a_start_come_in_order_and_none_that_is_turned_off():
    log = ChildLog()
    stages = [stage for stage, _ in groupby(reading([line], log).stage for line in lines_of("good"))]
    weights = [f"reading the weights{share}" for share in ("", ", 0%", ", 100%")]
    assert stages == ["starting", *weights, "warming up"]


def test_a_line_is_passed_on_with_its_level_and_without_vllms_prefixes():
    lines = list(map(ChildLog().take, lines_of("engine-killed")))
    assert ("ERROR", "AsyncLLM output_handler failed.") in lines and not any("pid=" in it.text for it in lines)
    assert {it.level for it in lines} == {"", "INFO", "WARNING", "ERROR"}


@pytest.mark.parametrize(("seconds", "cause"), [(5, CAUSES["truncated-weights"]), (3600, SILENT)])
def test_an_error_that_a_serving_vllm_has_outlived_is_not_blamed_for_its_death(seconds, cause):
    now = 0
    log = reading(lines_of("good") + lines_of("bad-value"), ChildLog(lambda: now))
    now += 10
    log.mark_serving()
    reading([line for line in lines_of("truncated-weights") if line.startswith("(Worker ")], log)
    now += seconds
    assert re.fullmatch(cause, reading(lines_of("engine-killed"), log).cause())


def test_a_failure_that_begins_just_before_the_news_that_vllm_serves_is_not_taken_for_a_silent_death():
    now = 0
    log = reading([*lines_of("good"), "torch.OutOfMemoryError: CUDA out of memory."], ChildLog(lambda: now))
    now += 1
    log.mark_serving()
    assert reading(lines_of("engine-killed"), log).cause() == "OutOfMemoryError: CUDA out of memory."


def test_a_start_keeps_its_cause_however_long_its_processes_take_to_end():
    now = 0
    log = reading(lines_of("truncated-weights"), ChildLog(lambda: now))
    now += 3600
    assert re.fullmatch(CAUSES["truncated-weights"], log.cause())


@pytest.mark.parametrize(
    ("printed", "cause"),
    [
        ("terminate called after throwing an instance of 'c10::Error'\n  what():  NCCL error", "NCCL error"),
        (
            "Fatal Python error: Segmentation fault\n\nCurrent thread 0x7f (most recent call first):",
            "Segmentation fault",
        ),
        ("RuntimeError: CUDA driver initialization failed.\n", "RuntimeError: CUDA driver initialization failed."),
    ],
)
def test_a_crash_that_no_recording_has_is_not_taken_for_a_silent_death(printed, cause):
    assert reading(printed.split("\n") + lines_of("killed-while-loading")).cause() == cause


def test_with_no_exception_the_last_lines_are_the_cause():
    assert reading(["one", "two", "", "three", "python: No module named vllm"]).cause() == (
        "two / three / python: No module named vllm"
    )
