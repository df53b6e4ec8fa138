"""What a vLLM worker's rank is made from, without Ray."""

from kvrelay.core.config import ServeConfig
from kvrelay.workers.startup.interface import WorkerSetup
from kvrelay.workers.tensors.shard import Shard

HOST, SECRET = "127.0.0.1", b"the cluster's secret"


def make_setup(checkpoint, role="decode", rank=0, host=HOST, cores=1, gpu="", gpu_share=1.0, **flags):
    """`flags` are fields of `ServeConfig`."""
    config = ServeConfig(model=checkpoint.name, engine="vllm", **flags)
    shard = Shard(rank, config.devices_of(role))
    return WorkerSetup(config, checkpoint, lambda: checkpoint.path, role, shard, host, cores, gpu, gpu_share, None)
