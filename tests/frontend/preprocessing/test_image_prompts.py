"""Each picture's tokens, and their place in the prompt, whatever the template does with the conversation."""

from functools import cache

import pytest

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.errors import ContextLengthError, InvalidRequestError
from kvrelay.core.images.layouts import layout_of
from kvrelay.frontend.prompt.media import CROWDED_OUT, UNREADABLE
from tests.support.checkpoints import SHARED_TEMPLATES, TIDE, needs_templates
from tests.support.image_prompts import ImagePrompts, save_without_weights, stock_ids, turn
from tests.support.vision_models import VISION_FAMILIES, picture, stock_processor

A, B, C = picture(40, 24), picture(40, 24, seed=1), picture(17, 60)
BIG_A, BIG_B, BIG_C = (picture(64, 64, seed) for seed in range(3))  # 64 tokens each, more than a note.
NAMES = {A: "A", B: "B", C: "C", BIG_A: "A", BIG_B: "B", BIG_C: "C"}
CHAT = [turn("user", A, "What is\n", C, B), turn("assistant", "Noise."), turn("user", "And this?", A)]
CALLS = [{"id": it, "type": "function", "function": {"name": "get_tide", "arguments": {}}} for it in "12"]
AGENT = [
    turn("user", "Look:", A),
    {"role": "assistant", "content": "", "tool_calls": CALLS},
    turn("tool", "second", B, tool_call_id="2"),
    turn("tool", "first", C, tool_call_id="1"),
]
PUBLISHED = {"gemma 4": "google-gemma-4-31B-it", "qwen3.5": "Qwen3.5-4B"}
MARKER = VISION_FAMILIES["qwen3.5"].shows_image
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    f"{{% if p.type == 'image' %}}{MARKER}{{% else %}}{{{{ p.text }}}}{{% endif %}}{{% endfor %}}{{% endif %}}"
)


def each(body, messages="messages"):
    return f"{{% for m in {messages} %}}[{{{{ m.role }}}}]{body}{{% endfor %}}."


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: save_without_weights(tmp_path_factory.mktemp("seeing"), name))


@pytest.fixture(scope="module")
def qwen(folder_of):
    return ImagePrompts(folder_of("qwen3.5"))


def shown(prompts, messages, **body):
    return (
        prompts.text(prompts.child(messages, **body), NAMES)
        .replace("<|vision_start|>", "<")
        .replace("<|vision_end|>", ">")
    )


@pytest.mark.parametrize("name", ["idefics3", "smolvlm", "gemma 3", "gemma 4", "qwen3-vl", "qwen3.5"])
def test_the_ids_are_those_of_transformers_and_each_range_holds_its_pictures_tokens(folder_of, name):
    processor, child = stock_processor(folder_of(name), name), ImagePrompts(folder_of(name)).child(CHAT)
    assert child.prompt == stock_ids(processor, CHAT)
    token_id = layout_of(Checkpoint.from_folder(folder_of(name))).token_id
    assert [image.data for image in child.images] == [A, C, B, A]
    for image in child.images:
        alone, own = stock_ids(processor, [turn("user", image.data)]), child.prompt[image.start : image.end]
        assert own[0] == own[-1] == token_id and own.count(token_id) == alone.count(token_id)
    assert len({image.digest for image in child.images}) == 3


@needs_templates
@pytest.mark.parametrize(
    ("name", "variables"), [("gemma 4", {}), ("qwen3.5", {}), ("qwen3.5", {"add_vision_id": True})]
)
def test_so_they_are_with_a_published_template(folder_of, name, variables):
    source = (SHARED_TEMPLATES / f"{PUBLISHED[name]}.jinja").read_text()
    prompts, processor = ImagePrompts(folder_of(name), chat_template=source), stock_processor(folder_of(name), name)
    variables = variables | {"enable_thinking": False}
    for messages in [CHAT, AGENT] if name == "qwen3.5" else [CHAT]:
        expected = stock_ids(processor, messages, chat_template=source, **variables)
        assert prompts.child(messages, chat_template_kwargs=variables).prompt == expected


@needs_templates
def test_a_picture_is_shown_in_a_role_for_which_the_template_drops_or_refuses_it(folder_of):
    gemma, qwen = (
        ImagePrompts(folder_of(name), chat_template=str(SHARED_TEMPLATES / f"{file}.jinja"))
        for name, file in PUBLISHED.items()
    )
    text = shown(gemma, AGENT, tools=[TIDE])
    assert "second<|image>(B)<image|>" in text and "first<|image>(C)<image|>" in text and not gemma.ignored
    assert "system\nOur logo:<(B)><|im_end|>" in shown(qwen, [turn("system", "Our logo:", B), turn("user", "Hi")])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (each("{{ m.content }}"), "[user]a\n<(A)>\n<(C)>[assistant]b[user]<(B)>\nc."),
        (each(PARTS, "messages | reverse"), "[user]<(B)>c[assistant]b[user]a<(A)><(C)>."),
        (each(PARTS.replace("m.content %}", "m.content | reverse %}")), "[user]<(C)><(A)>a[assistant]b[user]c<(B)>."),
        (each(PARTS.replace(MARKER, "")), "[user]a<(A)><(C)>[assistant]b[user]<(B)>c."),
        (each(PARTS.replace(MARKER, "{<|image_pad|>}")), "[user]a{(A)}{(C)}[assistant]b[user]{(B)}c."),
        (each("{% set last = loop.last %}" + PARTS.replace(MARKER, f"{{% if last %}}{MARKER}{{% endif %}}")), None),
        (each(PARTS.replace(MARKER, MARKER + "{{ raise_exception('one') if messages[2] }}")), None),
        (each(PARTS + PARTS), "[user]a<(A)><(C)>a<(A)><(C)>[assistant]bb[user]<(B)>c<(B)>c."),
    ],
    ids=["strings", "reversed turns", "reversed parts", "drops", "own marker", "drops earlier", "refuses", "repeats"],
)
def test_each_picture_stays_at_its_place_in_any_template(folder_of, template, expected):
    messages = [turn("user", "a", A, C), turn("assistant", "b"), turn("user", B, "c")]
    text = shown(ImagePrompts(folder_of("qwen3.5"), chat_template=template), messages)
    assert text == (expected or "[user]a<(A)><(C)>[assistant]b[user]<(B)>c.")


def test_results_that_are_moved_or_rewritten_keep_their_pictures(folder_of, qwen):
    assert "second\n<(B)>\n</tool_response>" in shown(qwen, AGENT, tools=[TIDE])
    one_call = "{% for c in m.tool_calls %}{{ c.function if loop.first else raise_exception('one') }}{% endfor %}"
    flags = {"chat_template": "{{ tools | tojson }}" + each(PARTS + one_call), "tool_call_parser": "hermes"}
    text = shown(ImagePrompts(folder_of("qwen3.5"), **flags), AGENT)
    assert text.index("[tool]first<(C)>") < text.index("[tool]second<(B)>")


def test_a_picture_in_a_message_that_the_template_drops_is_reported(folder_of):
    prompts = ImagePrompts(
        folder_of("qwen3.5"), chat_template=each(PARTS, "messages if 'kip' not in m.content | string")
    )
    assert "(A)" not in shown(prompts, [turn("user", "skip", A), turn("assistant", "b"), turn("user", B)])
    assert prompts.ignored == ["messages[].content[].image_url"]
    with pytest.raises(
        InvalidRequestError, match=r"messages\[0\].content\[1\]: The chat template leaves this image out"
    ):
        prompts.child([turn("user", "skip", A)])


@pytest.mark.parametrize("allowed", [False, True])
def test_a_users_own_image_token_moves_no_picture(folder_of, allowed):
    prompts = ImagePrompts(folder_of("qwen3.5"), allow_control_tokens=allowed)
    child = prompts.child([turn("user", MARKER, A, "<|image_pad|><|image_pad|>", C)])
    first, second = (MARKER.replace("<|image_pad|>", name) for name in ("(A)", "(C)"))
    assert f"{MARKER}{first}<|image_pad|><|image_pad|>{second}" in prompts.text(child, NAMES)
    strays = child.prompt.count(child.prompt[child.images[0].start]) - sum(it.num_tokens for it in child.images)
    assert strays == (3 if allowed else 0)


def test_a_prompt_does_not_end_in_an_images_token(folder_of):
    prompts = ImagePrompts(folder_of("qwen3.5"), chat_template=each(PARTS.replace(MARKER, "<|image_pad|>"))[:-1])
    with pytest.raises(InvalidRequestError, match="cannot end with an image"):
        prompts.child([turn("user", A)])


def test_over_the_limit_the_oldest_become_notes_and_a_new_one_is_refused_unread(folder_of):
    prompts = ImagePrompts(folder_of("qwen3.5"), limit_mm_per_prompt={"image": 2})
    text = shown(prompts, [turn("user", A, B), turn("assistant", "b"), turn("user", C)])
    assert f"{CROWDED_OUT}<(B)>" in text and "(C)" in text and prompts.ignored == ["messages[].content[].image_url"]
    with pytest.raises(InvalidRequestError, match="has 3 images, and the limit is 2") as refusal:
        prompts.child([turn("user", b"broken", A, "and", B)])
    assert refusal.value.param == "messages[0].content[3]"


def test_older_pictures_give_way_to_the_context_and_the_reply(qwen):
    messages = [turn("user", BIG_A), turn("assistant", "b"), turn("user", BIG_B), turn("user", BIG_C)]
    whole, saved = len(qwen.child(messages).prompt), 66 - len(CROWDED_OUT)

    def kept(context, **body):
        return "".join(NAMES[image.data] for image in qwen.child(messages, context, **body).images)

    assert (kept(whole + 5, max_tokens=5), qwen.ignored) == ("ABC", [])
    assert (kept(whole + 5, max_tokens=6), qwen.ignored) == ("BC", ["messages[].content[].image_url"])
    assert kept(whole + 5 - saved, max_tokens=5) == "BC" and kept(whole + 4 - saved, max_tokens=5) == "C"
    assert kept(whole + 1) == "C"  # With no limit, the reply still gets some room.
    with pytest.raises(ContextLengthError):
        kept(whole - 2 * saved)


def test_a_faulty_older_picture_leaves_the_others_at_their_places(qwen):
    text = shown(qwen, [turn("user", A[:-40], B), turn("assistant", "b"), turn("user", C)])
    assert f"{UNREADABLE}<(B)>" in text and "<(C)>" in text


def test_resume_marks_count_the_pictures_tokens(qwen):
    child = qwen.child([turn("system", "Logo:", B), turn("user", A)], wants_marks=True)
    before, after = (
        qwen.model.tokenizer.decode(part)
        for part in (child.prompt[: child.resume_marks[0]], child.prompt[child.resume_marks[1] :])
    )
    assert child.images[0].end < child.resume_marks[0] < child.images[1].start < child.resume_marks[1]
    assert before.endswith("<|im_start|>user\n") and after == "<|im_end|>\n<|im_start|>assistant\n"


def test_special_tokens_that_are_added_and_a_salt_keep_the_ranges_true(qwen):
    plain, salted = qwen.child(CHAT), qwen.child(CHAT, cache_salt="other", add_special_tokens=True)
    assert qwen.text(plain, NAMES) == qwen.text(salted, NAMES)
    assert {it.digest for it in plain.images}.isdisjoint(it.digest for it in salted.images)


@pytest.mark.parametrize("prefill", [[], [turn("assistant", "It is")]])
def test_the_users_picture_is_new_whichever_message_is_continued(qwen, prefill):
    with pytest.raises(InvalidRequestError, match=r"messages\[0\].content\[0\]: The PNG file is damaged"):
        qwen.child([turn("user", A[:-40], "What"), *prefill], continue_final_message=True)
