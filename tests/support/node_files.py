"""The files of a running server's private Ray."""

import re
from pathlib import Path


def private_folder(server):
    raylet = next(process for process in server.processes() if process.name() == "raylet")
    return Path(re.search(r"=(/\S*?/kvrelay-\w+)/\S*sockets", " ".join(raylet.cmdline()))[1])


def hide(server, file):
    """Renames a file of the model and deletes the node's copy, so that no worker can start. Returns the new path."""
    hidden = file.rename(file.with_name("hidden"))
    next(private_folder(server).glob(f"r/session_latest/kvrelay/*/*/{file.name}")).unlink()
    return hidden
