"""SmolLM3-3B, disaggregated. It downloads 6 GB, and needs about 16 GB of memory."""

import json

import pytest

from kvrelay.benchmarks.harness.server import serve
from tests.support.checkpoints import TIDE
from tests.support.clients import client


@pytest.mark.timeout(3600)
def test_it_reasons_calls_a_tool_and_uses_the_result():
    with serve("HuggingFaceTB/SmolLM3-3B", "--dtype", "bfloat16", "--kv-blocks", "256", timeout_s=1200) as server:
        assert "hermes" in server.log.read_text()
        api = client(server).with_options(timeout=1800)
        messages = [{"role": "user", "content": "When is high water in Brest? Look it up for 1 day."}]
        first = api.chat.completions.create(model="", messages=messages, tools=[TIDE], temperature=0, max_tokens=600)
        message = first.choices[0].message
        print(first.model_dump_json(indent=1))
        assert message.reasoning_content.strip() and "<" not in (message.content or "")
        assert first.choices[0].finish_reason == "tool_calls" and first.kvrelay["transferred_tokens"]
        [call] = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_tide", {"port": "Brest", "days": 1})

        # The template passes a result on as it is, so the tags that the model knows are the client's to add.
        result = '<tool_response>\n{"port": "Brest", "high_water": "06:42"}\n</tool_response>'
        messages += [message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": result}]
        second = api.chat.completions.create(model="", messages=messages, tools=[TIDE], temperature=0, max_tokens=500)
        print(second.model_dump_json(indent=1))
        answer = second.choices[0].message.content
        assert "6:42" in answer and "Brest" in answer and not set("{<") & set(answer)
