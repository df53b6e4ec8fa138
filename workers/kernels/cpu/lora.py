"""Sorts a step's rows by their adapter, once for all layers, and multiplies them with torch's operators."""

from itertools import pairwise

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kvrelay.workers.engine.step import NO_ADAPTER
from kvrelay.workers.kernels.specs import AdapterRows, LoraWeights


def rows_by_slot(slots: Tensor) -> dict[int, npt.NDArray[np.int64]]:
    """For each slot that some row has, those rows in order."""
    of_rows = slots.numpy()
    return {slot: np.flatnonzero(of_rows == slot) for slot in np.unique(of_rows).tolist() if slot != NO_ADAPTER}


def add_lora(out: Tensor, x: Tensor, weights: LoraWeights, rows: AdapterRows) -> Tensor:
    if "by slot" not in rows.kernel_metadata:
        rows.kernel_metadata["by slot"] = [(slot, _index(own)) for slot, own in rows_by_slot(rows.slots).items()]
    ranks = weights.ranks.tolist()
    for slot, own in rows.kernel_metadata["by slot"]:
        if not (rank := ranks[slot]):
            continue
        lows = x[own].float() @ weights.a[slot, :, :rank].float().mT  # [parts, rows, rank]
        b, total = weights.b[slot, :rank].float(), out[own].float()
        for low, (first, end) in zip(lows, pairwise(weights.edges), strict=True):
            total[:, first:end].addmm_(low, b[:, first:end])
        out[own] = total.to(out.dtype)  # Nothing is copied where `total` is a view of these rows.
    return out


def _index(rows: npt.NDArray[np.int64]) -> slice | Tensor:
    """Adjacent rows, such as a prompt's, need not be gathered."""
    first, last = int(rows[0]), int(rows[-1])
    return slice(first, last + 1) if last - first + 1 == len(rows) else torch.from_numpy(rows)
