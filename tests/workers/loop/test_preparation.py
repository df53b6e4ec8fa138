import queue
import threading
import time

from kvrelay.core.errors import StartupError
from kvrelay.core.protocol import wire
from kvrelay.workers.engine.scheduling.adapter_slots import AdapterLoad
from kvrelay.workers.loop.preparation import EncoderThread, LoaderThreads

IMAGE = wire.Image(b"cat", 1, 2)


def endless(image, check):
    while True:
        check()
        time.sleep(0.001)


def test_an_encoding_ends_at_its_timeout():
    ended = queue.Queue()
    EncoderThread(endless, 0.01).encode(IMAGE, ended.put)
    assert "--step-timeout-s (0.01 s)" in (finish := ended.get(timeout=30)).error and not finish.is_invalid


def test_a_stop_ends_one_encoding_and_not_the_next():
    ended, work = queue.Queue(), iter([endless, lambda image, check: check() or "embeddings"])
    encoder = EncoderThread(lambda *args: next(work)(*args))
    encoder.encode(IMAGE, ended.put)
    encoder.stop()
    assert "given up" in ended.get(timeout=30).error
    encoder.encode(IMAGE, ended.put)
    assert ended.get(timeout=30) == "embeddings"


def test_a_slow_download_holds_up_no_other_load_and_only_the_log_has_its_cause(caplog):
    ended, may_end = queue.Queue(), threading.Event()

    def fill(slot, adapter):
        if adapter.name == "slow":
            may_end.wait(30)
            raise StartupError("/a/folder is gone")

    loader = LoaderThreads(fill, 2)
    for slot, name in enumerate(("slow", "quick")):
        loader.load(AdapterLoad(slot, wire.Adapter(name, name)), ended.put)
    assert ended.get(timeout=30) is None
    may_end.set()
    assert "'slow'" in (error := ended.get(timeout=30)) and "/a/folder" not in error and "/a/folder" in caplog.text
