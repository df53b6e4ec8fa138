import os
import subprocess
import sys

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.process.ram import free_ram, own_bytes
from kvrelay.core.protocol.membership import Member
from kvrelay.deploy.launch.launch_config import prepare
from kvrelay.deploy.launch.ram_check import lack_of_memory


def test_more_workers_than_the_memory_holds_are_refused():
    serving = [Member("w0", "decode", "ready", pid=os.getpid())]
    too_many = 2 * free_ram() // own_bytes(os.getpid())
    assert lack_of_memory(serving, 1) is None
    assert f"Too little memory for {too_many} more worker(s)" in lack_of_memory(serving, too_many)
    assert lack_of_memory([], free_ram() // 2**20), "with none to measure, any number was let through"


@pytest.mark.parametrize("engine", ["torch", "sim"])
@pytest.mark.parametrize("flag", ["prefill", "decode", "frontends"])
def test_a_start_that_the_memory_cannot_hold_is_refused_before_the_model_is_fetched(flag, engine):
    settings = {"model": "/no/such/folder", "engine": engine, flag: free_ram() // 2**26}
    with pytest.raises(StartupError, match=f"Too little memory for .* Lower .*--{flag}"):
        prepare(ServeConfig(**settings))
    with pytest.raises(StartupError, match="Cannot get the model"):  # Other machines may have the room.
        prepare(ServeConfig(**settings, ray_address="auto"))


def test_a_workers_size_includes_the_processes_that_it_has_started():
    hog = "import sys; held = b'x' * 2**27; print(flush=True); sys.stdin.read()"
    command = ["sh", "-c", '"$0" -c "$1"; exit', sys.executable, hog]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        assert own_bytes(shell.pid) > 2**27
