"""The fields by which a request lowers its class. One that asks for a higher class is ignored, and named."""

from kvrelay.core.protocol.wire import BATCH, INTERACTIVE, PRIORITIES, STANDARD
from kvrelay.frontend.ignored_fields import note_ignored

_BY_NAME = {name: priority for priority, name in enumerate(PRIORITIES)}
_BY_NAME |= {"priority": INTERACTIVE, "default": STANDARD, "standard_only": STANDARD, "flex": BATCH}


def lowered(own: int, priority: object, service_tier: object) -> int:
    """`own` is the tenant's class. As in vLLM, a larger number comes later: each step above 0 is one class down."""
    if priority is None and service_tier is None:
        return own
    lowest = own
    for field, value in (("priority", priority), ("service_tier", service_tier)):
        if value is None or value == "auto":
            continue
        if field == "priority" and type(value) is int:
            wanted: int | None = min(own + value, BATCH)
        else:
            wanted = _BY_NAME.get(value) if isinstance(value, str) else None
        if wanted is None or wanted < own:
            note_ignored(field)
        else:
            lowest = max(lowest, wanted)
    return lowest
