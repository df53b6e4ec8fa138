"""The real SmolVLM's tokenizer, template and tiles, against transformers' processor."""

import pytest
import transformers

from kvrelay.core.checkpoints import hub
from tests.support.checkpoints import TIDE
from tests.support.image_prompts import ImagePrompts, stock_ids, turn
from tests.support.vision_models import picture

PHOTO, TALL, ICON = picture(640, 480), picture(90, 700), picture(16, 16)


@pytest.fixture(scope="module")
def folder():
    return hub.fetch_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3").path


@pytest.mark.parametrize(
    "messages",
    [
        [turn("user", PHOTO, "Describe it.")],
        [
            turn("system", "Be brief."),
            turn("user", "Compare\n", TALL, ICON, "\n\nthese."),
            turn("assistant", "No."),
            turn("user", "Try. ", PHOTO),
        ],
    ],
)
def test_the_ids_are_those_of_transformers(folder, messages):
    assert ImagePrompts(folder).child(messages).prompt == stock_ids(
        transformers.AutoProcessor.from_pretrained(folder), messages
    )


def test_a_results_picture_is_shown_though_the_template_knows_no_tools(folder):
    call = {"id": "1", "type": "function", "function": {"name": "get_tide", "arguments": "{}"}}
    called = {"role": "assistant", "content": "", "tool_calls": [call]}
    child = (prompts := ImagePrompts(folder)).child(
        [turn("user", "<image>?"), called, turn("tool", ICON)], tools=[TIDE]
    )
    before, after = prompts.text(child, {ICON: "ICON"}).split("(ICON)")
    assert before.endswith("<tool_response>\n<fake_token_around_image><row_1_col_1>") and "</tool_response>" in after
    assert child.prompt.count(child.prompt[child.images[0].start]) == 17 * 64
