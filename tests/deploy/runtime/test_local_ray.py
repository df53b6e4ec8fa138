"""The end of a private Ray, with plain processes in its place."""

import subprocess

import psutil

from kvrelay.deploy.runtime import local_ray
from tests.support.clients import survivors


def test_it_waits_for_a_process_that_is_slow_to_die_and_not_for_a_zombie(monkeypatch):
    monkeypatch.setattr(local_ray, "_REAPING_S", 0.001)
    monkeypatch.setattr(local_ray, "_DYING_S", 3600)
    command = ["sh", "-c", "exec 3<&0; { read _ <&3; sleep 0.1; } & echo $!; exec sleep 60"]  # `sleep` reaps nobody.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        try:
            dying = psutil.Process(int(parent.stdout.readline()))
            parent.stdin.close()
            local_ray._wait_for_end([dying])
            assert not survivors([dying]) and parent.poll() is None
        finally:
            parent.kill()
