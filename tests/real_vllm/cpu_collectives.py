"""The two collectives that data-parallel experts need, and that vLLM lacks on a CPU. It imports this by a flag."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Extension:
    """What `--worker-extension-cls` names."""


def all_gatherv(self, tensors, dim=0, sizes=None):
    gathered = [None] * self.world_size
    dist.all_gather_object(gathered, tensors, group=self.cpu_group)
    if isinstance(tensors, torch.Tensor):
        return torch.cat(gathered, dim)
    return [torch.cat(parts, dim) for parts in zip(*gathered, strict=True)]


def reduce_scatterv(self, tensor, dim=0, sizes=None):
    dist.all_reduce(total := tensor.clone(), group=self.cpu_group)
    return total.split(sizes, dim)[self.rank_in_group]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
