"""vLLM's own folders of LoRA adapters on one node.

vLLM reads an adapter again, within a step, whenever it has evicted it, and dies if it cannot. So these files are ours.
"""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvrelay.core.checkpoints.adapter import read_adapter
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.wire import Adapter
from kvrelay.workers.vllm.messages import Placed, PlaceLora, RemoveLora, lora_path

logger = logging.getLogger(__name__)


class LoraFolders:
    """One thread follows the orders in turn, since finding an adapter may mean a download. `answer` is called on it."""

    def __init__(self, root: Path, find: Callable[[Adapter], Path], answer: Callable[[Placed], None]) -> None:
        self._root = root
        self._find = find
        self._answer = answer
        self._thread = ThreadPoolExecutor(1, "adapters")

    def take(self, order: PlaceLora | RemoveLora) -> None:
        if isinstance(order, PlaceLora):
            self._thread.submit(self._place, order.adapter)
        else:
            self._thread.submit(shutil.rmtree, self._root / lora_path(order.digest), ignore_errors=True)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _place(self, adapter: Adapter) -> None:
        try:
            self._fill(self._root / lora_path(adapter.digest), adapter)
        except Exception as error:
            is_foreseen = isinstance(error, StartupError | OSError)
            logger.error("The adapter %r could not be loaded: %s", adapter.name, error, exc_info=not is_foreseen)
            self._answer(Placed(adapter.digest, has_failed=True))
        else:
            self._answer(Placed(adapter.digest, has_failed=False))

    def _fill(self, folder: Path, adapter: Adapter) -> None:
        source = self._find(adapter)
        folder.mkdir()
        for name in read_adapter(source, adapter.name).names:
            try:
                (folder / name).hardlink_to((source / name).resolve())
            except OSError:  # It is on another file system.
                shutil.copyfile(source / name, folder / name)
        if read_adapter(folder, adapter.name).digest() != adapter.digest:
            raise StartupError(f"{source} has other content than when the adapter was named.")
