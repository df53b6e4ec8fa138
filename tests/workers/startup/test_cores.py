import os

import torch

from kvrelay.workers.startup.cores import CoreShare


def test_the_first_rank_to_begin_a_step_leaves_cores_for_the_others(tmp_path):
    before = torch.get_num_threads()
    with CoreShare.claim(tmp_path / "cores", num_cores=6, ranks=3).step():
        assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


def test_a_worker_that_died_in_a_step_takes_no_share_of_the_cores(tmp_path):
    before = torch.get_num_threads()
    survivor = CoreShare(tmp_path / "cores", 0, 2, num_cores=4)
    if (child := os.fork()) == 0:
        try:
            with CoreShare(tmp_path / "cores", 1, 2, num_cores=2 * before).step():
                os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with survivor.step():
        assert torch.get_num_threads() == 4
    torch.set_num_threads(before)
