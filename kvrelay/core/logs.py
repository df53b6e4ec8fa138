"""How a process of the cluster writes its log."""

import logging


def log_as(name: str, log_format: str = "text") -> None:
    logging.basicConfig(format=f"%(levelname)s {name}: %(message)s")
