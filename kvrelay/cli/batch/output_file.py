"""A batch's output, which is also the only record of what is done. Results are appended, by one run at a time."""

import fcntl
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvrelay.cli.batch.input_file import InputFile, Line
from kvrelay.cli.batch.results import Result, Totals, decode_result, opening
from kvrelay.core.errors import StartupError

_LINES_PER_REPORT = 256


class OutputFile:
    def __init__(self, path: Path, source: InputFile) -> None:
        """Opens or creates the file, and locks it. The lock ends with the process, however that ends."""
        self.path = path
        self.totals = Totals()
        self._source = source
        with self._writing():
            self._check_kind()
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            try:
                self._lock()
            except BaseException:
                os.close(self._fd)
                raise

    def close(self) -> None:
        os.close(self._fd)

    def resume(self, lines: dict[bytes, Line], retry_failed: bool, on_progress: Callable[[float], None]) -> None:
        """Takes the lines that have a result out of `lines`. It changes the file only after checking all of it."""
        end = known = 0
        row, dropped, orphan = b"\n", set(), None
        with self._writing():
            size = os.fstat(self._fd).st_size
            for number, next_row in enumerate(self._rows(), 1):
                if number % _LINES_PER_REPORT == 0:
                    on_progress(end / size)
                if (parsed := _parse(next_row)) is None and next_row.strip():
                    if not _is_cut_result(next_row, lines, after_results=known > 0):
                        raise self._refusal(f"its line {number} is not a result of kvrelay batch")
                    break
                row = next_row
                end += len(row)
                if parsed is None:
                    continue
                line_id, result = parsed
                known += line_id in lines
                if retry_failed and result.error:
                    dropped.add(number)
                    if line_id not in lines:  # Its line has been mended or removed.
                        orphan = orphan or self._stranger(number, result, retry_failed)
                elif lines.pop(line_id, None):
                    self.totals.add(result)
                else:
                    raise self._stranger(number, result, retry_failed)
            if orphan and not known:
                raise orphan
            if end < size:
                os.ftruncate(self._fd, end)
            if not row.endswith(b"\n"):
                os.write(self._fd, b"\n")
            if dropped:
                self._rewrite_without(dropped)

    def append(self, result: Result) -> None:
        data, written = result.encode(), 0
        with self._writing():
            try:
                while written < len(data):
                    written += os.write(self._fd, data[written:])
            except OSError:
                with suppress(OSError):  # If this fails too, the next run removes the half line.
                    os.ftruncate(self._fd, os.fstat(self._fd).st_size - written)
                raise
        self.totals.add(result)

    def sync(self) -> None:
        """Puts the results on the disk, and raises if they are no longer under the file's name."""
        with self._writing():
            os.fsync(self._fd)
            if not self._is_at_path():
                raise StartupError(f"{self.path} was moved, deleted or replaced during the run.")

    def _check_kind(self) -> None:
        if str(self.path) == "-":
            raise StartupError("OUT must be a file, as a run resumes from it.")
        if not self.path.parent.is_dir():
            raise StartupError(f"Cannot write {self.path}: there is no folder {self.path.parent}.")
        with suppress(FileNotFoundError):
            if os.path.samestat(found := self.path.stat(), self._source.stat):
                raise StartupError(f"Cannot write {self.path}: it is the input. Name another file for the results.")
            if not stat.S_ISREG(found.st_mode):
                kind = "a folder" if self.path.is_dir() else "not a regular file, so no run could resume from it"
                raise StartupError(f"Cannot write {self.path}: it is {kind}.")

    def _lock(self) -> None:
        with suppress(BlockingIOError):
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._is_at_path():  # If not, another run has just rewritten it, and holds the new file.
                return
        raise StartupError(f"Another kvrelay batch is writing {self.path}. Wait for it to end, or stop it.")

    def _is_at_path(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), os.fstat(self._fd))
        except FileNotFoundError:
            return False

    def _rows(self) -> Iterator[bytes]:
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(0)
            if file.peek(1)[:1].strip() not in (b"", b"{"):  # Such a file may be huge, and have no line ends.
                raise self._refusal("its line 1 is not a result of kvrelay batch")
            yield from file

    def _rewrite_without(self, numbers: set[int]) -> None:
        """A locked copy takes the file's place, so a kill leaves one or the other whole."""
        target = self.path.resolve()
        fd, name = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
            os.fchmod(fd, stat.S_IMODE(os.fstat(self._fd).st_mode))
            with open(fd, "ab", closefd=False) as copy:
                copy.writelines(row for number, row in enumerate(self._rows(), 1) if number not in numbers)
            os.fsync(fd)
            Path(name).replace(target)
            fd, self._fd = self._fd, fd
        finally:
            os.close(fd)
            Path(name).unlink(missing_ok=True)

    def _stranger(self, number: int, result: Result, retry_failed: bool) -> StartupError:
        problem = f"its line {number} answers no line of {self._source.path} as it is now, or answers one twice"
        hint = " If you have mended lines that failed, pass --retry-failed."
        return self._refusal(problem, hint if result.error and not retry_failed else "")

    def _refusal(self, problem: str, hint: str = "") -> StartupError:
        return StartupError(
            f"Cannot resume from {self.path}: {problem}. The file is unchanged. Name another, or delete it.{hint}"
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(f"Cannot write {self.path}: {error.strerror}.") from None


def _parse(row: bytes) -> tuple[bytes, Result] | None:
    try:
        result = decode_result(row)
        return result.line_id, result
    except (ValueError, RecursionError):
        return None


def _is_cut_result(row: bytes, lines: dict[bytes, Line], after_results: bool) -> bool:
    """Whether it is what a kill leaves of a result. A power cut may leave zeros in place of the rest."""
    if row.endswith(b"\n"):
        return False
    head = (row.rstrip(b"\0") if after_results else row)[: len(opening(bytes(16)))]
    return not head or any(opening(line_id).startswith(head) for line_id in lines)
