import pytest

from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.membership import Limits, SamplingLimits
from kvrelay.deploy.control.worker_limits import common_limits


def test_the_strictest_of_each_limit_holds():
    first = Limits(100, 9, 64, SamplingLimits(0.01, 2, 2, 5, 99, {"min_p": "a"}))
    second = Limits(200, 9, 64, SamplingLimits(0, 3, 1, 99, 7, {"logit_bias": "b"}))
    both = Limits(100, 9, 64, SamplingLimits(0.01, 2, 1, 5, 7, {"min_p": "a", "logit_bias": "b"}))
    assert common_limits(first, second, "w1", may_hand_off=True) == both
    assert common_limits(second, first, "w0", may_hand_off=True) == both


def test_block_sizes_must_agree_even_without_hand_offs():
    with pytest.raises(StartupError, match=r"w1 has KV blocks of 64 tokens, and the other workers have blocks of 16\."):
        common_limits(Limits(9, 9, 16), Limits(9, 9, 64), "w1", may_hand_off=False)


def test_kv_formats_must_agree_only_for_hand_offs():
    others = Limits(9, 9, kv_format={"dtype": "bfloat16", "layout": "HND", "backend": "A"})
    own = Limits(9, 9, kv_format={"dtype": "fp8", "layout": "HND"})
    words = "workers: its backend is not set, and theirs is A; its dtype is fp8, and theirs is bfloat16. Give"
    with pytest.raises(StartupError, match=words):
        common_limits(others, own, "w1", may_hand_off=True)
    assert common_limits(others, own, "w1", may_hand_off=False) == others


def test_what_speculation_does_is_kept():
    plain = Limits(9, 9, 16)
    for own in (
        Limits(9, 9, 16, speculation="draft", takes_predictions=True),
        Limits(9, 9, 16, speculation_obstacle="a"),
    ):
        for pair in (own, own), (own, plain), (plain, own):
            assert common_limits(*pair, "w1", may_hand_off=True) == own
