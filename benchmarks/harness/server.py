"""Runs `kvrelay serve` in a process of its own, and measures what a server's processes use."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# For a benchmark of the native engine's speed. Greedy replies to random prompts fall into loops, which drafts guess.
NO_SPECULATION = ("--speculative-method", "off")


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path
    startup_s: float

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def controller(self) -> psutil.Process | None:
        for process in self.processes():
            with suppress(psutil.Error):
                if process.cmdline()[:1] and process.cmdline()[0].startswith("ray::Controller"):
                    return process
        return None

    def peak_bytes(self) -> int:
        """Its processes' peak resident sizes, added up, so shared pages count in each. Only Linux keeps the peak."""
        total = 0
        for process in self.processes():
            with suppress(psutil.Error, OSError):
                status = Path(f"/proc/{process.pid}/status").read_text() if psutil.LINUX else ""
                peak = re.search(r"VmHWM:\s*(\d+) kB", status)
                total += int(peak[1]) * 1024 if peak else process.memory_info().rss
        return total

    def cores_used(self, seconds: float) -> float:
        """The CPU time of all its processes over that period, as a share of one core."""
        processes = self.processes()
        before = cpu_seconds(processes)
        time.sleep(seconds)
        return (cpu_seconds(processes) - before) / seconds


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Of all their threads, in user and kernel mode."""
    return float(sum(sum(process.cpu_times()[:2]) for process in processes))


@contextmanager
def serve(model: str, *flags: str, env: Mapping[str, str] | None = None, timeout_s: float = 240) -> Iterator[Server]:
    """Starts a cluster on a free port, and waits for its banner."""
    with tempfile.NamedTemporaryFile(suffix=".log") as output:
        log, started = Path(output.name), time.monotonic()
        command = [sys.executable, "-m", "kvrelay", "serve", model, "--port", "0", *flags]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env, process_group=0)
        try:
            while not (ready := re.search(r"is ready at (\S+) ", log.read_text())):
                if process.poll() is not None or time.monotonic() - started > timeout_s:
                    raise RuntimeError("kvrelay serve did not become ready.")
                time.sleep(0.05)
            yield Server(ready[1], process, log, time.monotonic() - started)
        except Exception as error:
            error.add_note(f"The server's log:\n{log.read_text()[-8000:]}")
            raise
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
