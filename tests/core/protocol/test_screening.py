import pytest

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.protocol.screening import fault_in

ABLE = Limits(64, 100, takes_adapters=True, takes_images=True)
IMAGE, ADAPTER = wire.Image(b"x", 1, 7, (2, 3)), wire.Adapter("a", "digest")


def fault(limits=ABLE, scores=False, **inputs):
    params = wire.SamplingParams(1, logprobs=0, score_prompt=scores)
    return fault_in(wire.Submit(wire.Request("", [1] * 10, params, **inputs)), limits, 4)


def test_a_worker_takes_only_the_inputs_that_it_has_room_for():
    assert fault(adapter=ADAPTER, images=(IMAGE, wire.Image(b"y", 7, 9))) is None
    assert fault(Limits(64, 100), adapter=ADAPTER) == "adapter"
    assert fault(Limits(64, 100), images=(IMAGE,)) == "images"
    assert fault(scores=True, images=(IMAGE,)) == "prompt scoring"


@pytest.mark.parametrize(
    "places", [[(-1, 2)], [(3, 3)], [(5, 10)], [(1, 5), (4, 8)], [(5, 8), (1, 3)], [(1, 7, (2, 2))], [(1, 7, (-2, -3))]]
)
def test_images_that_do_not_fit_their_prompt_are_refused(places):
    assert fault(images=tuple(wire.Image(b"x", *it) for it in places)) == "images"
