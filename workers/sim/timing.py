"""How long a simulated step takes. It reads no clock, so it serves virtual time as well."""

from kvrelay.workers.engine.step import Step


def step_seconds(step: Step, token_ms: float, prefill_tokens_per_s: float) -> float:
    """One token time if anything decodes, plus other tokens and drafts at the prefill rate.

    No token time, no delay.
    """
    if not token_ms:
        return 0.0
    decodes = sum(chunk.decodes for chunk in step)
    prefilled = sum(chunk.end - chunk.start + len(chunk.drafts) for chunk in step) - decodes
    return (token_ms / 1000 if decodes else 0.0) + prefilled / prefill_tokens_per_s
