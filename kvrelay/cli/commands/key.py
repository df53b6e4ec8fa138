"""`kvrelay key`: a new API key, and its digest for the tenants file."""

import json
import secrets
import sys

from kvrelay.core.errors import StartupError
from kvrelay.core.tenants import DIGEST_PREFIX, NAME, NAME_RULE, key_digest

_KEY_PREFIX = "kvr-"  # So that people and secret scanners can tell a key from a digest.
_KEY_BYTES = 24


def run_key(tenant: str, as_json: bool) -> None:
    """Standard output is for scripts, and the advice goes to standard error."""
    if not NAME.fullmatch(tenant):
        raise StartupError(f"A tenant's name has {NAME_RULE}.")
    key = _KEY_PREFIX + secrets.token_hex(_KEY_BYTES)
    digest = DIGEST_PREFIX + key_digest(key.encode()).hex()
    if as_json:
        print(json.dumps({"tenant": tenant, "key": key, "digest": digest}))
        return
    print(f"key: {key}\ndigest: {digest}", flush=True)
    print(
        f"\nGive the key to {tenant}. It is stored nowhere, and cannot be shown again.\n"
        f"In the tenants file, put this line under `tenants:`, or add the digest to the keys that {tenant} has:\n\n"
        f'  {tenant}: {{keys: ["{digest}"]}}',
        file=sys.stderr,
    )
