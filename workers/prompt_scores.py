"""The log probabilities of a prompt's own tokens, which evaluation harnesses ask for."""

import torch
from torch import Tensor

from kvrelay.core.wire import Token
from kvrelay.workers.sequence import Step


def score_prompts(logits: Tensor, step: Step) -> Tensor:
    """Fills in each chunk's `scores`, and returns the other rows of `logits`: those to sample from."""
    row, sampled = 0, []
    for chunk in step:
        if chunk.scored:
            table = logits[row : row + len(chunk.scored)].float().log_softmax(-1)
            ids = chunk.sequence.tokens[chunk.scored.start + 1 : chunk.scored.stop + 1]
            own = table.gather(1, torch.tensor(ids, device=table.device)[:, None])[:, 0]
            best, best_ids = table.topk(min(chunk.sequence.request.params.logprobs or 0, table.shape[1]))
            tops = (tuple(zip(*pair, strict=True)) for pair in zip(best_ids.tolist(), best.tolist(), strict=True))
            chunk.scores = tuple(map(Token, ids, own.tolist(), tops))
            row += len(chunk.scored)
        if chunk.samples:
            sampled.append(row)
            row += 1
    return logits[sampled]
