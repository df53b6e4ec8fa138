"""A thinking block's signature. It proves nothing here, since a client may send any history that it likes."""

from base64 import b64decode, b64encode

_SHOWN = "kvrelay"  # Some clients discard a block whose signature is empty.
_CARRYING = "kvrelay:"


def signature(hidden_reasoning: str) -> str:
    """It carries reasoning that the block leaves out, which the next turn's prompt needs and no server keeps."""
    return _CARRYING + b64encode(hidden_reasoning.encode()).decode() if hidden_reasoning else _SHOWN


def reasoning_in(signature: str) -> str:
    """Empty for another provider's signature, or a damaged one."""
    try:
        return b64decode(signature.removeprefix(_CARRYING)).decode() if signature.startswith(_CARRYING) else ""
    except ValueError:
        return ""
