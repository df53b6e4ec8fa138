"""What every rank of a vLLM worker checks on its node, before anything is loaded."""

from typing import Self

from kvrelay.core.errors import StartupError
from kvrelay.core.vllm.environment import check_vllm
from kvrelay.workers.startup.interface import WorkerSetup


class VllmRank:
    def __init__(self, setup: WorkerSetup) -> None:
        config = setup.config
        if config.device == "cuda" and not setup.gpu:
            raise StartupError("--device cuda needs a GPU, and Ray has found none.")
        self.device_name = "cuda" if setup.gpu else "cpu"
        self.dtype_name: str = config.dtype
        self.kernels_name = f"vLLM {check_vllm(config.vllm_python, needs_nixl=config.may_hand_off)}"
        self._setup = setup

    @classmethod
    def create(cls, setup: WorkerSetup) -> Self:
        return cls(setup)
