"""The model's own log probabilities, before grammar, bias, penalties and temperature."""

from torch import Tensor

from kvrelay.core.protocol.wire import Token
from kvrelay.workers.tensors.batch import to_host


class Logprobs:
    """Of one token for each row of `logits`, with as many of the best alternatives as that row's count."""

    def __init__(self, logits: Tensor, ids: Tensor, counts: list[int]) -> None:
        table = logits.float().log_softmax(-1)
        own = table.gather(1, ids.clamp(min=0).long()[:, None])[:, 0]
        self._counts = counts
        self._columns = [to_host(part) for part in (ids, own, *table.topk(min(max(counts), table.shape[1])))]

    def tokens(self) -> list[Token]:
        """Only once the device has finished."""
        rows = zip(self._counts, *(column.tolist() for column in self._columns), strict=True)
        return [
            Token(token, own, tuple(zip(best_ids, best, strict=True))[:count])
            for count, token, own, best, best_ids in rows
        ]
