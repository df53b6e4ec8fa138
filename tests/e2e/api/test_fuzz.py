from tests.support.checkpoints import QWEN
from tests.support.clients import wait_until_idle
from tests.support.fuzzing import fuzz


def test_generated_requests_meet_no_server_error(serve):
    server = serve("qwen3", QWEN, max_model_len=1024)
    findings = fuzz(server.url, valid=5)
    assert not findings.faults, "\n".join(findings.faults)
    assert findings.accepted.total() > findings.sent.total() / 5, str(findings)
    wait_until_idle(server)
