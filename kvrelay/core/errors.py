"""Errors whose message is written for the user. Anything else that is raised is a bug of ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil

_MAX_CHARS = 4096  # A refusal may quote its request, as a template's does, and must still be small.
_TRY_VLLM = "Try --engine vllm, which serves more architectures, quantisations and sizes."


class StartupError(Exception):
    """The cluster cannot start as asked. The command prints the message, with no traceback."""


class UnsupportedModelError(StartupError):
    """The checkpoint needs something that the engine cannot compute correctly."""

    def __init__(self, model: str, reason: str, vllm_may_help: bool = True) -> None:
        super().__init__(model, reason, vllm_may_help)

    def __str__(self) -> str:
        model, reason, vllm_may_help = self.args
        return f"Cannot serve {model}: {reason}." + (f" {_TRY_VLLM}" if vllm_may_help else "")


@contextmanager
def naming_draft() -> Iterator[None]:
    """Keeps an error in the draft model's checkpoint from being taken for one in the model's."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--speculative-model: {error}") from error


class RequestError(Exception):
    """One request failed. The class says whose fault it is, as an HTTP status."""

    status = 500
    code: str | None = None
    retry_after_s: int | None = None  # For the Retry-After header.
    should_retry = True  # False tells the SDKs not to, whatever the status.

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message[:_MAX_CHARS])
        self.param = param and param[:_MAX_CHARS]


class InvalidRequestError(RequestError):
    status = 400


class ContextLengthError(InvalidRequestError):
    code = "context_length_exceeded"


class AuthenticationError(RequestError):
    status = 401
    code = "invalid_api_key"


class ForbiddenError(RequestError):
    status = 403


class ModelNotFoundError(RequestError):
    status = 404
    code = "model_not_found"


class BodyTooLargeError(RequestError):
    status = 413


class InvalidOutputError(RequestError):
    """The model's reply is not what the request asked for. Clients retry a 500, and another sample may pass."""

    code = "invalid_output"


class OverloadedError(RequestError):
    """The queues are full."""

    status = 429
    code = "rate_limit_exceeded"
    retry_after_s = 1


class RateLimitError(OverloadedError):
    """The tenant has reached one of its limits."""

    def __init__(self, message: str, limit: str, wait_s: float, *, should_retry: bool = True) -> None:
        super().__init__(message)
        self.limit = limit  # Its name in the tenants file.
        self.wait_s = wait_s
        self.retry_after_s = max(1, ceil(wait_s))
        self.should_retry = should_retry  # False if the request alone is over the limit.


class UnavailableError(RequestError):
    """No worker can take the request now."""

    status = 503
    retry_after_s = 1
