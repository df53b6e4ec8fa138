import pytest

from tests.support.clients import kvrelay

pytestmark = pytest.mark.timeout(600)


def test_a_failed_start_gives_vllms_own_cause_in_one_message(smollm, engine_flags):
    done = kvrelay("serve", str(smollm.path), *engine_flags, "--port", "0", "--max-model-len", "99999", status=1)
    messages = [line for line in (done.stdout + done.stderr).splitlines() if "vLLM failed to start" in line]
    assert len(messages) == 1 and "max_position_embeddings=8192" in messages[0]


def test_pools_whose_kv_would_differ_never_serve(smollm, engine_flags):
    other_rope = """--prefill-vllm-args=--hf-overrides '{"rope_theta": 5000}'"""
    done = kvrelay("serve", str(smollm.path), *engine_flags, "--port", "0", other_rope, status=1)
    assert "hf_overrides" in done.stderr and "5000" in done.stderr
