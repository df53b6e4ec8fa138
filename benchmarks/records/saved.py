"""The JSON files that commands save for later: a format's name and version, then the fields of one record."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from kvrelay.core.errors import StartupError

T = TypeVar("T")


@dataclass(frozen=True)
class SavedFormat(Generic[T]):
    record: type[T]
    name: str
    version: int  # Each version has only added fields, whose defaults hold for the earlier ones.
    description: str  # Completes "FILE is not ...".

    def encode(self, record: T) -> bytes:
        return msgspec.json.encode({"format": self.name, "version": self.version} | msgspec.to_builtins(record)) + b"\n"

    def read(self, path: Path) -> T:
        try:
            raw = path.read_bytes()
            content = msgspec.json.decode(raw.decode(json.detect_encoding(raw)))
        except OSError as error:
            raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise StartupError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(content, dict) or content.get("format") != self.name:
            raise StartupError(f"{path} is not {self.description}.")
        if content.get("version") not in range(1, self.version + 1):
            raise StartupError(
                f"{path} is in version {content.get('version')!r} of the format, and this kvrelay reads only "
                f"up to version {self.version}. A newer kvrelay may open it."
            )
        try:
            return msgspec.convert(content, self.record)
        except (ValueError, StartupError) as error:
            raise StartupError(f"{path} is damaged: {str(error).rstrip('.')}.") from None
