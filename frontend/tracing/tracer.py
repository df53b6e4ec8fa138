"""One frontend's tracing, which follows the version of the settings that is in force."""

import asyncio
import logging
import os
from collections.abc import Mapping

from kvrelay.frontend.monitoring.requests.records import APIS
from kvrelay.frontend.monitoring.visit import Visit
from kvrelay.frontend.preprocessing.served_model import ServedModel
from kvrelay.frontend.preprocessing.versions import Versions
from kvrelay.frontend.tracing.sender import Sender
from kvrelay.frontend.tracing.settings import FLAG, TraceSettings, check_node, disabled_by, read_settings

logger = logging.getLogger(__name__)


class Tracer:
    """Use it on one event loop."""

    def __init__(self, frontend: str, versions: Versions) -> None:
        self._frontend, self._versions = frontend, versions
        self._settings: dict[ServedModel, TraceSettings] = {}  # Of the versions that trace.
        self._sender: Sender | None = None

    def add_version(self, model: ServedModel, variables: Mapping[str, str]) -> None:
        """Raises if it could not trace as asked. `variables` are the command's, and beat this node's."""
        if not (endpoint := model.config.otlp_traces_endpoint):
            return
        if switch := disabled_by(os.environ) or disabled_by(variables):
            logger.warning("%s turns tracing off, so %s has no effect.", switch, FLAG)
            return
        check_node(settings := read_settings(endpoint, {**os.environ, **variables}))
        self._settings[model] = settings

    def follow_versions(self) -> None:
        current, loaded = self._versions.current, self._versions.loaded.values()
        self._settings = {model: it for model, it in self._settings.items() if model is current or model in loaded}
        settings = self._settings.get(current)
        if self._sender and self._sender.settings != settings:
            self._sender.close()
            self._sender = None
        if settings and not self._sender:
            self._sender = Sender(settings, self._frontend, current.config.name)

    def note_end(self, visit: Visit) -> None:
        if self._sender and visit.method == "POST" and visit.path in APIS:
            self._sender.add(visit)

    async def flush(self) -> None:
        if self._sender:
            await asyncio.to_thread(self._sender.flush)

    def close(self) -> None:
        """It may block for a moment, so call it once no request is left."""
        if sender := self._sender:
            self._sender = None
            sender.flush()
            sender.close()
