"""A tenant's allowances, in the headers that OpenAI's and Anthropic's clients read."""

import time
from math import ceil

from kvrelay.core.errors import RateLimitError
from kvrelay.frontend.rate_limits.limiter import Account

Headers = list[tuple[bytes, bytes]]


def allowance_headers(account: Account, *, is_anthropic: bool) -> Headers:
    """`reset` is when the allowance is whole again."""
    headers = []
    for unit, allowance in ((b"requests", account.requests), (b"tokens", account.tokens)):
        if not (limit := allowance.limit):
            continue
        name, reset_s = b"x-ratelimit-%b-" + unit, allowance.wait_s(limit)
        if is_anthropic:
            name = b"anthropic-ratelimit-" + unit + b"-%b"
            reset = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(ceil(time.time() + reset_s))).encode()
        else:
            reset = b"%.3fs" % reset_s if reset_s >= 1 else b"%dms" % ceil(reset_s * 1000)
        headers += [
            (name % b"limit", b"%d" % limit),
            (name % b"remaining", b"%d" % max(0, limit - allowance.used)),
            (name % b"reset", reset),
        ]
    return headers


def retry_headers(error: RateLimitError) -> Headers:
    """Both SDKs prefer it to `retry-after`."""
    return [(b"retry-after-ms", b"%d" % ceil(error.wait_s * 1000))]
