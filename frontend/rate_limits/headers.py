"""A tenant's allowances, in the headers that OpenAI's and Anthropic's clients read."""

import time
from functools import lru_cache
from math import ceil

from kvrelay.core.errors import RateLimitError
from kvrelay.frontend.rate_limits.limiter import Account

Headers = list[tuple[bytes, bytes]]


def allowance_headers(account: Account, *, is_anthropic: bool) -> Headers:
    """`reset` is when the allowance is whole again."""
    headers = []
    for unit, allowance in (("requests", account.requests), ("tokens", account.tokens)):
        if not (limit := allowance.limit):
            continue
        limit_header, remaining_name, reset_name = _fixed_parts(unit, limit, is_anthropic)
        reset_s = allowance.wait_s(limit)
        if is_anthropic:
            reset = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(ceil(time.time() + reset_s))).encode()
        else:
            reset = b"%.3fs" % reset_s if reset_s >= 1 else b"%dms" % ceil(reset_s * 1000)
        headers += [limit_header, (remaining_name, b"%d" % max(0, limit - allowance.used)), (reset_name, reset)]
    return headers


@lru_cache(1024)
def _fixed_parts(unit: str, limit: int, is_anthropic: bool) -> tuple[tuple[bytes, bytes], bytes, bytes]:
    name = (f"anthropic-ratelimit-{unit}-%b" if is_anthropic else f"x-ratelimit-%b-{unit}").encode()
    return (name % b"limit", b"%d" % limit), name % b"remaining", name % b"reset"


def retry_headers(error: RateLimitError) -> Headers:
    """Both SDKs prefer it to `retry-after`."""
    return [(b"retry-after-ms", b"%d" % ceil(error.wait_s * 1000))]
