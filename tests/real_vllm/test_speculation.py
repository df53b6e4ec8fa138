"""kvrelay's own flags for speculation, on real vLLM."""

import httpx
import pytest

from kvrelay.benchmarks.harness.server import serve
from tests.real_vllm.scenes import finish, send
from tests.support.clients import wait_until_idle

pytestmark = pytest.mark.timeout(1200)


def drafts(server, source):
    """Those proposed, and those accepted."""
    lines = [it for it in httpx.get(f"{server.url}/metrics").text.splitlines() if f'source="{source}"' in it]
    return [sum(float(it.split()[-1]) for it in lines if kind in it) for kind in ("worker_draft_", "worker_accepted_")]


@pytest.mark.parametrize(("method", "source"), [("ngram", "context"), ("draft", "model")])
def test_several_tokens_a_step_are_the_same_tokens_after_a_hand_off(smollm, engine_flags, native, method, source):
    flags = ["--speculative-method", "ngram"] if method == "ngram" else ["--speculative-model", str(smollm.path)]
    with serve(str(smollm.path), *engine_flags, *flags, "--disagg", "always", timeout_s=900) as server:
        assert f"({method})" in server.log.read_text()
        for name in ("long", "short", "one token", "grammar", "token mask", "penalties"):
            assert finish(send(server, name)).outcome == native[name].outcome, name

        first = finish(send(server, "long", cache_salt="s", logprobs=1))
        assert first.report["transferred_tokens"] and len(first.logprobs) == 48 and max(first.logprobs) <= 0
        assert finish(send(server, "long", cache_salt="s")).cached >= 240
        wait_until_idle(server)
        proposed, accepted = drafts(server, source)
        assert proposed >= accepted > 0
