import psutil
import pytest

from kvrelay.benchmarks.harness.server import serve
from tests.support.apis import ask
from tests.support.clients import kvrelay, wait_for_restart, workers

pytestmark = pytest.mark.timeout(600)


def test_a_failed_start_gives_vllms_own_cause_in_one_message(smollm, engine_flags):
    done = kvrelay("serve", str(smollm.path), *engine_flags, "--port", "0", "--max-model-len", "99999", status=1)
    messages = [line for line in (done.stdout + done.stderr).splitlines() if "vLLM failed to start" in line]
    assert len(messages) == 1 and "max_position_embeddings=8192" in messages[0]


def test_pools_whose_kv_would_differ_never_serve(smollm, engine_flags):
    other_rope = """--prefill-vllm-args=--hf-overrides '{"rope_theta": 5000}'"""
    done = kvrelay("serve", str(smollm.path), *engine_flags, "--port", "0", other_rope, status=1)
    assert "hf_overrides" in done.stderr and "5000" in done.stderr


def test_a_context_that_was_fitted_to_the_pool_holds_for_a_worker_that_restarts(smollm, engine_flags):
    flags = [*engine_flags[:4], "--enforce-eager", "--prefill", "0", "--kv-blocks", "9"]
    with serve(str(smollm.path), *flags, timeout_s=500) as server:
        assert "up to 1024 tokens" in server.log.read_text()  # vLLM keeps one block for itself.
        (worker,) = workers(server)
        psutil.Process(worker["pid"]).kill()
        again = wait_for_restart(server, worker, 400)
        assert "--max-model-len 1024" in " ".join(psutil.Process(again["pid"]).children()[0].cmdline())
        assert ask(server, "completions", prompt=[9] * 1020, max_tokens=4, ignore_eos=True).tokens == 4


def test_the_doctors_trial_takes_a_batch_limit_beyond_its_own(engine_flags):
    flags = [*engine_flags[:4], "--prefill", "0", "--vllm-args", "--enforce-eager --max-num-seqs 512"]
    assert "Kernels: vLLM" in kvrelay("doctor", "--name", "trial", *flags).stdout
