import os

from kvrelay.core.ram import free_ram, own_bytes
from kvrelay.deploy.pools import lack_of_memory
from kvrelay.deploy.roster import WorkerEntry


def test_more_workers_than_the_memory_holds_are_refused_and_those_on_their_way_count():
    serving = [WorkerEntry("w0", "decode", "ready", pid=os.getpid(), is_new=False)]
    too_many = 2 * free_ram() // own_bytes(os.getpid())
    assert lack_of_memory(serving, 1) is None
    assert f"Too little memory for {too_many} more worker(s)" in lack_of_memory(serving, too_many)
    joining = [WorkerEntry("new", "decode")] * too_many
    assert lack_of_memory(serving + joining, 1)
    assert lack_of_memory(serving + joining, 0) is None and lack_of_memory(serving + joining, -1) is None
