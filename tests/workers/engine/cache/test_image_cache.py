import pytest

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.cache.groups import FULL, LayerGroups, Window
from kvrelay.workers.engine.cache.image_cache import ImageCache
from kvrelay.workers.engine.step import Finish
from tests.support.rig import Rig
from tests.support.toy_model import ToyRunner, toy_embeddings, toy_output

PROMPT = [1, 2, 3, 4, 5, *[9] * 10, 6, 7, 8]


@pytest.fixture
def rig():
    return Rig()


def picture(name, start=5, tokens=10):
    return wire.Image(name.encode(), start, start + tokens, data=b"the file")


def ask(rig, name, *images, prompt=PROMPT, **options):
    rig.submit(name, prompt, 4, images=images, **options)
    rig.run()
    assert rig.tokens[name] == toy_output(prompt, 4, images=images)
    return rig.reports[name].cached_tokens


def encodes(node):
    return node.engine.status().images.encodes.done


def test_two_pictures_of_one_size_share_only_the_text_before_them(rig):
    decode, prefill = rig.add("decode", images=ImageCache(99)), rig.add("prefill", images=ImageCache(99))
    hits = [ask(rig, str(at), picture(name), via="prefill") for at, name in enumerate(("cat", "dog", "cat"))]
    assert hits == [0, 4, 16]
    assert (encodes(prefill), encodes(decode)) == (2, 0)
    rig.assert_idle()


def test_a_picture_in_a_cached_prefix_is_not_encoded_again_though_its_embeddings_are_gone(rig):
    node = rig.add("decode", images=ImageCache(10))
    ask(rig, "first", picture("cat"))
    ask(rig, "other", picture("dog"))
    ask(rig, "next turn", picture("cat"), picture("owl", 18), prompt=[*PROMPT, *[9] * 10, 1])
    assert encodes(node) == 3


def test_cached_embeddings_serve_a_picture_in_another_place(rig):
    node = rig.add("decode", images=ImageCache(99))
    ask(rig, "first", picture("cat"))
    assert ask(rig, "moved", picture("cat", 6), prompt=[0, *PROMPT]) == 0
    assert (encodes(node), node.engine.status().images.hits) == (1, 1)


@pytest.mark.parametrize("capacity", [1, 10, 25])
def test_prompts_with_more_pictures_than_fit_are_served_within_the_bound(rig, capacity):
    node, prompt = rig.add("decode", images=ImageCache(capacity), blocks=128), list(range(50))
    sets = {name: tuple(picture(f"{name}{at}", 1 + 11 * at) for at in range(4)) for name in "abc"}
    for name, images in sets.items():
        rig.submit(name, prompt, 4, images=images)
    used = []
    rig.run(until=lambda: used.append(node.engine.status().images.used_tokens))
    assert all(rig.tokens[name] == toy_output(prompt, 4, images=images) for name, images in sets.items())
    assert (max(used) < capacity + 10, encodes(node)) == (True, 12)


def test_other_prompts_and_streams_go_on_while_a_picture_is_encoded(rig):
    node = rig.add("decode", images=ImageCache(99))
    node.prepares = False
    rig.submit("sees", [*PROMPT, *range(60)], 4, images=[picture("cat")])
    rig.submit("text", list(range(40)), 9)
    rig.run()
    assert (rig.finishes, len(node.encodings)) == ({"text": "length"}, 1)


def test_a_picture_that_fails_costs_only_its_requests(rig):
    node = rig.add("decode", images=ImageCache(99))
    node.prepares = False
    for name in ("cat", "dog"):
        rig.submit(name, PROMPT, 4, images=[picture(name)])
    rig.run()
    node.end_encoding(Finish("error", "It is broken."))
    node.prepares = True
    rig.run()
    assert (rig.errors, rig.finishes["dog"]) == ({"cat": "It is broken."}, "length")
    rig.assert_idle()


def test_an_encoding_stops_once_no_request_has_its_picture_and_a_later_request_is_not_failed(rig):
    node = rig.add("decode", images=ImageCache(99))
    node.prepares = False
    for name in "ab":
        rig.submit(name, PROMPT, 4, images=[picture("cat")])
    for name, stops in (("a", 0), ("b", 1)):
        rig.run()
        rig.cancel(name)
        rig.collect()
        assert node.stops == stops
    rig.submit("again", PROMPT, 4, images=[picture("cat")])
    rig.run()
    node.end_encoding(Finish("error", "It was given up."))
    node.prepares = True
    rig.run()
    assert (rig.finishes, node.engine.status().images.encodes.failed) == ({"again": "length"}, 0)


def test_flows_take_turns_at_the_encoder(rig):
    order = []
    rig.add("decode", images=ImageCache(999), encode=lambda image: order.append(image.digest) or toy_embeddings(image))
    for name in ("a1", "a2", "a3", "b1"):
        flow = wire.Flow(name[0], weight=100 if name[0] == "a" else 1)
        rig.submit(name, [1, 9, 2], 1, images=[picture(name, 1, 1)], order=("", 0, 0.0, flow))
    rig.run()
    assert order == [b"a1", b"b1", b"a2", b"a3"]


def test_one_prompts_many_pictures_do_not_hold_up_the_next_prompts_first(rig):
    order = []
    rig.add("decode", images=ImageCache(999), encode=lambda image: order.append(image.digest) or toy_embeddings(image))
    rig.submit("many", list(range(30)), 1, images=[picture(str(at), 1 + 3 * at, 2) for at in range(8)])
    rig.submit("one", [1, 9, 2], 1, images=[picture("one", 1, 1)])
    rig.run()
    assert order.index(b"one") == 1


@pytest.mark.parametrize("step_tokens", [11, 12, 14])
@pytest.mark.parametrize("blocks", [15, 18, 64])
def test_no_chunk_ends_inside_a_picture_whose_tokens_see_each_other(rig, step_tokens, blocks):
    runner, prompt = ToyRunner(blocks, 4, groups=LayerGroups((FULL, Window(3)))), [*PROMPT, *[9] * 10, 1]
    node = rig.add("decode", runner, images=ImageCache(99, 10), step_tokens=step_tokens, seqs=2)
    sets = {name: (picture(name), picture(name * 2, 18)) for name in "abc"}
    for name, images in sets.items():
        rig.submit(name, prompt, 3, images=images, salt=name)
    rig.run()
    assert list(rig.finishes.values()) == ["length"] * 3
    assert not [end for step in node.steps for _, end in step if 5 < end < 15 or 18 < end < 28]


def test_a_requests_choices_keep_one_copy_of_a_file(rig):
    node = rig.add("decode", images=ImageCache(99))
    for name in "ab":
        rig.submit(name, PROMPT, 4, images=[picture("cat")])
    first, second = (it.request.images[0] for it in node.engine.streams())
    assert first is second
