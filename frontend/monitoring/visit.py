"""An HTTP request, from its arrival to its end. The journal and the tracer each get it once it has ended."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvrelay.core.errors import RequestError
from kvrelay.core.tenants import Tenant
from kvrelay.frontend.generation.generation import Generation


@dataclass(slots=True)
class Visit:
    id: str  # The client's `x-request-id`, if it sent a plain one. So two requests may have the same.
    arrived_at: float
    method: str
    path: str  # As the client wrote it, so it may be any text.
    headers: Iterable[tuple[bytes, bytes]]
    tenant: Tenant | None = None  # None without a tenants file, and for an unknown key.
    priority: int | None = None  # Its class, once its body has been read.
    status: int = 0  # 0: no reply has begun.
    reply_headers: Iterable[tuple[bytes, bytes]] = ()  # For any reply that it gets from now on.
    generation: Generation | None = None
    error: RequestError | None = None  # What it was answered with, or would have been.

    @property
    def is_admin(self) -> bool:
        """For one that has been let in. Without a tenants file, everyone is."""
        return self.tenant is None or self.tenant.admin

    def header(self, wanted: bytes) -> bytes:
        for name, value in self.headers:
            if name == wanted:
                return value
        return b""
