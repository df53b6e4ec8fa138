"""Printing and logging neither fail nor block."""

import os
import subprocess
import sys

import pytest

from tests.support.outputs import KINDS, unwritable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")

START = """
import logging, os, sys, tracemalloc
from kvrelay.core.process import logs, streams
streams._EXIT_WAIT_S = float(sys.argv[1])
"""
FLOOD = """
tracemalloc.start()
for _ in range(400):
    say("x" * 100_000)
assert tracemalloc.get_traced_memory()[1] < 2**24
"""
COMMAND = f"streams.make_output_lossy()\nsay = lambda it: (print(it, flush=True), print(it, file=sys.stderr)){FLOOD}"
ACTOR = f"logs.log_as('w0')\nsay = logging.error{FLOOD}"


def run(code, last_words_s=0.05, **options):
    return subprocess.run([sys.executable, "-c", START + code, str(last_words_s)], timeout=60, **options)


@pytest.mark.parametrize("code", [COMMAND, ACTOR], ids=["command", "actor"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_process_whose_output_cannot_be_written_goes_on_in_bounded_memory(kind, code):
    with unwritable(kind) as output:
        assert run(code, stdout=output, stderr=output).returncode == 0


def test_a_librarys_own_write_to_a_full_pipe_does_not_block_and_the_pipe_stays_as_it_was_for_others():
    code = "import ctypes; streams.make_output_lossy(); ctypes.CDLL(None).write(2, b'x', 1)"
    with unwritable("full pipe") as output:
        assert run(code, stderr=output).returncode == 0 and os.get_blocking(output)


def test_output_that_was_closed_from_the_start_goes_to_no_later_file():
    code = "streams.make_output_lossy(); print('Hi'); assert os.open(os.devnull, os.O_RDONLY) > 2"
    assert run(code, preexec_fn=lambda: os.closerange(1, 3)).returncode == 0


def test_a_reader_gets_every_line_in_order_with_the_last():
    code = "streams.make_output_lossy()\nfor n in range(30_000): print(n, file=sys.stderr if n % 3 else sys.stdout)"
    output = run(code, 60, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    assert output.split() == list(map(str, range(30_000)))
