"""The OTEL_ variables that a command hands to the frontends."""

import os
from collections.abc import Container

from kvrelay.core.config import ServeConfig
from kvrelay.frontend.tracing.settings import check_node, disabled_by, own_variables, read_settings


def trace_variables(config: ServeConfig, running: dict[str, str] | None, named: Container[str]) -> dict[str, str]:
    """Raises for a bad one. A change keeps the `running` ones, and adds its own only if it names the endpoint."""
    variables = dict(running or {})
    if running is None or "otlp_traces_endpoint" in named:
        variables |= own_variables(os.environ)
    if config.otlp_traces_endpoint and not disabled_by(variables):
        settings = read_settings(config.otlp_traces_endpoint, variables)
        if config.ray_address is None and running is None:  # Otherwise only the frontends know what they have.
            check_node(settings)
    return variables
