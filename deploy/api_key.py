"""The key that kvrelay makes where the API is open to the network, and the user did not ask for that with --host.

Ray's key-value store has it, so that a keeper on any node gets the same settings and adopts the workers. A file has it
for the user, and for later starts.
"""

import logging
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import ray

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.ports import is_loopback
from kvrelay.deploy.runtime.ray_internals import ON_HEAD, serve_address, store_delete, store_get, store_put

logger = logging.getLogger(__name__)

_ENTRY = "kvrelay/{}/api-key"  # In Ray's key-value store, by the cluster's name.


def needs_key(config: ServeConfig) -> bool:
    return not (config.has_api_key or config.no_api_key or is_loopback(config.host))


def make_key(cluster: str) -> tuple[str, Path]:
    """Returns the key that the cluster has or last had, or else a new one, and its file on this machine."""
    file = Path(os.environ.get("XDG_CONFIG_HOME") or Path("~/.config").expanduser(), "kvrelay", f"{cluster}.key")
    saved = ""
    with suppress(OSError, UnicodeError):
        if (status := file.stat()).st_uid == os.getuid() and not status.st_mode & 0o077:
            saved = file.read_text().strip()
    store_put(_ENTRY.format(cluster), (saved or secrets.token_hex(24)).encode(), overwrite=False)
    key = store_get(_ENTRY.format(cluster)).decode()
    if key != saved:
        _save(key, file)
    return key, file


def forget_key(cluster: str) -> None:
    """The file stays, so that clients keep their key."""
    store_delete(_ENTRY.format(cluster))


def for_serve_application(config: ServeConfig) -> ServeConfig:
    """With the host that Serve listens on, and with a key if that needs one. Its file is on the head."""
    # `serve run` and `serve build` make the application before they join Ray, so the host is not known.
    running = serve_address() if ray.is_initialized() else None
    config = config.model_copy(update={"host": running[0] if running else "0.0.0.0"})
    if not needs_key(config):
        return config
    if not running:
        raise StartupError("Only `serve deploy` can make an API key. Set KVRELAY_API_KEY, or no-api-key in the args.")
    key, file = ray.get(ray.remote(**ON_HEAD)(make_key).remote(config.name))
    logger.warning("The API listens on %s, so it needs a key. It is in %s on the head.", config.host, file)
    return config.model_copy(update={"api_key": key})


def _save(key: str, file: Path) -> None:
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        fd, draft = tempfile.mkstemp(dir=file.parent)  # Only its owner can read it.
        with os.fdopen(fd, "w") as stream:
            stream.write(f"{key}\n")
        Path(draft).replace(file)
    except OSError as error:
        raise StartupError(
            f"Cannot save an API key in {file}: {error.strerror}. Give one with --api-key, or use --no-api-key."
        ) from None
