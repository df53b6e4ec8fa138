"""Each kind of layer state crosses between workers of one rank and of two. tests/slow has the other families."""

import pytest

from tests.workers.models.test_families import PROMPTS, assert_greedy
from tests.workers.models.tiny_families import save_family
from tests.workers.parallel.groups import serving


def check_hand_offs(name, folder):
    stock = save_family(folder, name)
    with serving(folder, 1, 2, transfer="tcp") as (one, two):
        for prefill, decode in ((two, one), (one, two)):
            for prompt, reply in zip(PROMPTS, decode.generate(PROMPTS, 8, prefill), strict=True):
                assert_greedy(stock, prompt, [token.id for token in reply], 8)


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek v3", "qwen3.5 moe", "nemotron 3"])
def test_a_hand_off_between_one_rank_and_two_gives_transformers_tokens(name, tmp_path):
    check_hand_offs(name, tmp_path)
