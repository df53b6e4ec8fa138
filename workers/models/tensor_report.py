"""Says how a checkpoint's tensors differ from those that its config.json implies."""

import logging
from collections.abc import Iterable

logger = logging.getLogger(__name__)

_REBUILT = ("rotary_emb.inv_freq", ".masked_bias")  # Buffers that older versions of transformers saved.


def describe_missing(name: str, stored: Iterable[str]) -> str:
    """Points at a prefix that a wrapper left, such as `_orig_mod.`. transformers would use random weights."""
    tail = "." + name.removeprefix("model.")
    similar = min((other for other in stored if other.endswith(tail)), default=None)
    return f"its weights lack {name}" + (f". They have {similar}, which would need renaming" if similar else "")


def warn_of_unused(model: str, names: Iterable[str]) -> None:
    if unused := sorted(name for name in names if not name.endswith(_REBUILT)):
        logger.warning(
            "%s has %d tensor(s) that its config.json has no place for, and they are not used: %s%s",
            model,
            len(unused),
            ", ".join(unused[:3]),
            ", ..." if len(unused) > 3 else ".",
        )
