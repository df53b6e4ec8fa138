"""Machines for `ray up`: each has sshd, and its own network, process ids, home and /tmp.

`ray stop` kills every Ray process that it sees, so nothing here runs outside such a machine.
"""

import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.clients import wait_for

needs_sshd = pytest.mark.skipif(
    not all(map(shutil.which, ["ssh", "sshd", "rsync"])), reason="it needs OpenSSH's client and server, and rsync"
)

HOME = "/home/ubuntu"
SHARED = "/mnt"  # The folder of them all.

_BOOT = f"""
    mount --bind "$1" {SHARED}
    mount --bind {SHARED}/"$2"/home /home
    mount --bind {SHARED}/"$2"/tmp /tmp
    mount --bind {SHARED}/passwd /etc/passwd
    mount -t tmpfs none /dev/shm
    mount -t tmpfs -o mode=755 none /run
    mkdir /run/sshd
    "$3" -D -e -f {SHARED}/sshd_config &
    wait
"""


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Hosts:
    """They share 10.78.0.0/24. Each also has a second address with the default route, which leads nowhere."""

    def __init__(self, stack, folder, **variables):
        self._stack, self._folder, self._booted = stack, folder, {}
        self._prefix = f"kvrelay-{secrets.token_hex(3)}-"
        self._variables = {"PATH": f"{Path(shutil.which('rsync')).parent}:/usr/bin:/bin"} | variables
        self._add_network("switch")
        _ip(f"-n {self._prefix}switch link add bridge0 up type bridge")
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        (folder / "passwd").write_text(f"ubuntu:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n")
        (folder / "sshd_config").write_text(
            f"HostKey {SHARED}/key\nAuthorizedKeysFile {SHARED}/key.pub\nStrictModes no\nPidFile none\n"
            f"SetEnv {' '.join(f'{name}={value}' for name, value in self._variables.items())}\n"
        )

    def add(self, number):
        """Returns its address. It is switched off."""
        address = f"10.78.0.{number}"
        space = self._add_network(address)
        for step in (
            f"link add eth0 type veth peer name port{number} netns {self._prefix}switch",
            f"addr add {address}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
            "link add outer up type bridge",
            f"addr add 10.79.{number}.1/24 dev outer",
            "route add default dev outer",
        ):
            _ip(f"-n {space} {step}")
        _ip(f"-n {self._prefix}switch link set port{number} master bridge0 up")
        (self.home(address) / ".ssh").mkdir(parents=True)
        (self._folder / address / "tmp").mkdir()
        shutil.copy(self._folder / "key", self.home(address) / ".ssh/id_ed25519")
        (self.home(address) / ".bashrc").write_text(f"export PATH={self._variables['PATH']}\n")
        self._stack.callback(self.switch_off, address)
        return address

    def home(self, address):
        return self._folder / address / HOME.removeprefix("/")

    def boot(self, address):
        log = self._folder / address / "sshd.log"
        apart = ["ip", "netns", "exec", self._prefix + address, "unshare", "--pid", "--kill-child", "--mount-proc"]
        with log.open("w") as output:
            boot = ["bash", "-ec", _BOOT, "bash", self._folder, address, shutil.which("sshd")]
            self._booted[address] = subprocess.Popen([*apart, *boot], stdin=subprocess.DEVNULL, stderr=output)
        wait_for(lambda: "listening" in log.read_text() or self._booted[address].poll() is not None)
        assert self._booted[address].poll() is None, log.read_text()

    def switch_off(self, address):
        if process := self._booted.pop(address, None):
            process.kill()  # The kernel then ends all of its processes.
            process.wait()

    def run(self, address, script, check=True):
        """In its home. Returns what it printed."""
        spaces = Path(f"/proc/{self._booted[address].pid}/ns")
        assert (spaces / "pid_for_children").readlink() != Path("/proc/self/ns/pid").readlink()
        enter = ["nsenter", f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        env = self._variables | {"HOME": HOME, "PATH": f"{Path(sys.executable).parent}:{self._variables['PATH']}"}
        log = self._folder / address / "commands.log"  # Not a pipe, which SSH's lingering master would hold open.
        with log.open("a+") as output:
            start = output.tell()
            command = [*enter, "bash", "-ec", f"cd; {script}"]
            ended = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            output.seek(start)
            printed = output.read()
        assert not (check and ended.returncode), printed
        return printed

    def _add_network(self, name):
        _ip(f"netns add {self._prefix}{name}")
        self._stack.callback(_ip, f"netns del {self._prefix}{name}")
        return self._prefix + name
