import json
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")
def test_every_rank_gets_the_same_sums_in_one_shot_or_none_uses_it():
    result = subprocess.run(
        [sys.executable, "-m", "tests.workers.collectives.one_shot_ranks"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    seen = {"sound": True, "no memory": "refused", "no link": "refused", "lost writes": "refused"}
    assert json.loads(result.stdout) == [seen] * 3
