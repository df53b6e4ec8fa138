"""Builds a C file for this processor with the system's compiler, and keeps the result for the next start."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

# No -ffast-math: NaN must reach the sampler, and it would change the whole process's rounding mode.
_FLAGS = (
    *("-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fopenmp", "-fPIC"),
    # For AMD's processors GCC would leave a lone chain of multiply-adds unfused, and a row's bits depend on its tile.
    "--param=avoid-fma-max-bits=0",
)
_TIMEOUT_S = 120


class BuildError(Exception):
    pass


def load_library(source: Path) -> ctypes.CDLL:
    """torch must be imported first: the library is linked to no OpenMP runtime, so that it can only get torch's.

    With a runtime of its own, two sets of spinning threads would fight over the cores. Files that `source`
    includes must lie beside it, so that a change to them is seen.
    """
    try:
        # The predefined macros name the compiler's version, and every processor feature that it will use.
        macros = _compiler(*_FLAGS, "-dM", "-E", "-x", "c", os.devnull)
        parts = [part.read_bytes() for part in sorted(source.parent.glob("*.c"))]
        key = hashlib.sha256(repr((parts, _FLAGS, sorted(macros.splitlines()))).encode()).hexdigest()
        name, cache = f"{source.stem}-{key[:32]}.so", _private_cache()
        if cache:
            with suppress(OSError):  # Not built yet, or damaged.
                return ctypes.CDLL(str(cache / name))
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            built, unlinked = Path(folder, name), Path(folder, "unlinked.o")
            _compiler(*_FLAGS, "-c", str(source), "-o", str(unlinked))
            _compiler("-shared", str(unlinked), "-lm", "-o", str(built))
            library = ctypes.CDLL(str(built))
            if cache:
                with built.open("rb") as file:
                    os.fsync(file.fileno())
                built.replace(cache / name)  # Atomic, so workers that build at once all see a whole file.
            return library
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise BuildError(str(error)) from error


def _compiler(*arguments: str) -> str:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    if result.returncode:
        raise BuildError(f"{command[0]} failed: {' '.join(result.stderr.split())[:300] or result.returncode}")
    return result.stdout


def _private_cache() -> Path | None:
    """None unless this user, and nobody else, can write there: its files are loaded as code."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvrelay").absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o022 and os.access(folder, os.W_OK):
            return folder
    return None
