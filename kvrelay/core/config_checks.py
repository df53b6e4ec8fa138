"""Refuses settings that contradict each other, or that the engine would not obey."""

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError


def check_speculation(config: ServeConfig) -> None:
    method, engine = config.speculative_method, f"--engine {config.engine}"
    if config.speculation == "draft" and not config.abilities.loads_model:
        given = "--speculative-model" if config.speculative_model else "--speculative-method draft"
        raise StartupError(f"{given} is refused with {engine}, which runs no model. Use --speculative-method ngram.")
    if config.speculation == "draft" and not config.speculative_model:
        raise StartupError("--speculative-method draft needs a draft model. Name one with --speculative-model.")
    if config.speculation != "draft" and config.speculative_model:
        raise StartupError(f"--speculative-model has no effect with --speculative-method {method}.")
    if config.speculation == "off" and config.num_speculative_tokens:
        cause = f", which is off with {engine}" if method == "auto" else ""
        raise StartupError(f"--num-speculative-tokens has no effect with --speculative-method {method}{cause}.")
