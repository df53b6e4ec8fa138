"""Tools that are built in, hosted, deferred or not allowed, and the prefix that stays cached with them."""

import json

import pytest
from openai.types.responses import Response

from tests.support.apis import CHATS, ask, continued, events, post, prompts_of, tool_for
from tests.support.checkpoints import CALL, HI, TIDE, TURNS, Preprocessed, make_checkpoint

MOON = {"name": "get_moon", "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}}}
HOSTED = {
    "chat": {"type": "web_search"},
    "responses": {"type": "web_search"},
    "messages": {"type": "web_search_20250305", "name": "web_search"},
}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("api", CHATS)
def test_a_hosted_tool_is_named_beside_others_and_refused_alone(qwen, api):
    reply = ask(qwen, api, "x", tools=[HOSTED[api], tool_for(api, MOON)])
    assert reply.ignored == [f"tools[].{HOSTED[api]['type']}"]
    refusal = post(qwen, api, tools=[HOSTED[api]])
    assert refusal.status_code == 400 and "cannot run here" in refusal.text


@pytest.mark.parametrize("api", CHATS)
def test_the_choice_of_tools_leaves_the_prompt_as_it_is(qwen, api, monkeypatch):
    prompts, tools = prompts_of(qwen, monkeypatch), [tool_for(api, TIDE["function"]), tool_for(api, MOON)]
    ask(qwen, api, "x", tools=tools)
    assert ask(qwen, api, CALL, tools=tools, tool_choice={"type": "none"} if api == "messages" else "none").calls == []
    if api != "messages":
        allowed = {"mode": "auto", "tools": [tool_for(api, {"name": "get_moon"})]}
        choice = {"type": "allowed_tools"} | ({"allowed_tools": allowed} if api == "chat" else allowed)
        assert ask(qwen, api, call("get_moon"), tools=tools, tool_choice=choice).calls == [("get_moon", {})]
        assert "grammar forbids" in post(qwen, api, sim_output=CALL, tools=tools, tool_choice=choice).text
    assert len(set(prompts)) == 1


def test_a_model_that_may_call_nothing_is_kept_from_opening_a_call(tmp_path):
    preprocessed = Preprocessed(make_checkpoint(tmp_path, None, TURNS, ["<tool_call>"]), tool_call_parser="hermes")
    [opener] = preprocessed.tokenizer.encode("<tool_call>")
    assert preprocessed.preprocess(tools=[TIDE], tool_choice="none")[1].params.logit_bias == {opener: -100}
    assert preprocessed.preprocess(tools=[TIDE])[1].params.logit_bias == {}


def test_a_tool_that_claude_code_finds_is_shown_in_the_searchs_result(qwen, monkeypatch):
    prompts, search = prompts_of(qwen, monkeypatch), tool_for("messages", {"name": "ToolSearch"})
    never, tide = (tool_for("messages", it, defer_loading=True) for it in (MOON, TIDE["function"]))
    first = ask(qwen, "messages", call("ToolSearch"), tools=[never, search])
    found = continued("messages", HI, first.whole, [{"type": "tool_reference", "tool_name": "get_tide"}] * 2)
    second = ask(qwen, "messages", CALL, tools=[never, tide, search], **found)
    assert second.calls[0][0] == "get_tide" and second.cached > 0
    assert prompts[1].startswith(prompts[0].partition("[user]Hi")[0]) and "get_moon" not in prompts[1]
    assert prompts[1].count('"days": {"type": "integer"}') == 1

    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    ask(qwen, "messages", "x", tools=[hosted, search, never])
    assert "get_moon" in prompts[-1]


def test_a_conversation_can_add_and_remove_tools(qwen, monkeypatch):
    prompts, tools = prompts_of(qwen, monkeypatch), [tool_for("messages", TIDE["function"])]
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool_for("messages", MOON)}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "get_tide"}},
    ]
    body = {"tools": tools, "messages": [*HI, {"role": "system", "content": changes}]}
    assert ask(qwen, "messages", call("get_moon"), **body).calls == [("get_moon", {})]
    assert prompts[0].index("[user]Hi") < prompts[0].index("zone")
    assert "grammar forbids" in post(qwen, "messages", sim_output=CALL, **body).text


def test_a_tool_that_codex_finds_is_shown_in_the_searchs_result(qwen, monkeypatch):
    prompts, tools = prompts_of(qwen, monkeypatch), [{"type": "tool_search", "execution": "client"}]
    [item] = ask(qwen, "responses", call("tool_search", query="tide"), tools=tools).whole["output"]
    assert (item["type"], item["execution"], item["arguments"]) == ("tool_search_call", "client", {"query": "tide"})
    sea = {"type": "namespace", "name": "sea", "tools": [tool_for("responses", MOON, defer_loading=True)]}
    found = {"type": "tool_search_output", "call_id": item["call_id"], "execution": "client", "tools": [sea]}
    [made] = ask(qwen, "responses", call("sea__get_moon"), tools=tools, input=[*HI, item, found]).whole["output"]
    assert (made["namespace"], made["name"]) == ("sea", "get_moon")
    assert prompts[1].startswith(prompts[0].partition("[user]Hi")[0]) and "zone" in prompts[1]


@pytest.mark.parametrize(
    ("kind", "name", "argument"),
    [
        ("bash_20250124", "bash", "restart"),
        ("text_editor_20250124", "str_replace_editor", "undo_edit"),
        ("text_editor_20250728", "str_replace_based_edit_tool", "insert_text"),
        ("memory_20250818", "memory", "old_path"),
    ],
)
def test_anthropics_built_in_tools_get_their_schemas(qwen, kind, name, argument, monkeypatch):
    prompts = prompts_of(qwen, monkeypatch)
    reply = ask(qwen, "messages", call(name, command="view"), tools=[{"type": kind, "name": name}])
    assert reply.calls == [(name, {"command": "view"})] and argument in prompts[0]


@pytest.mark.parametrize(
    ("kind", "arguments", "result"),
    [
        (
            "shell",
            {"commands": ["ls"]},
            {"output": [{"stdout": "a.txt", "stderr": "", "outcome": {"type": "timeout"}}]},
        ),
        ("local_shell", {"command": ["ls"]}, {"output": "a.txt"}),
        ("apply_patch", {"type": "delete_file", "path": "b"}, {"status": "failed", "output": "a.txt"}),
    ],
)
def test_openais_built_in_tools_are_called_and_replayed_as_their_own_items(qwen, kind, arguments, result, monkeypatch):
    prompts, output, tools = prompts_of(qwen, monkeypatch), call(kind, **arguments), [{"type": kind}]
    whole = ask(qwen, "responses", output, tools=tools, tool_choice={"type": kind}).whole
    [item] = whole["output"]
    [typed] = Response.model_validate_json(json.dumps(whole | {"tool_choice": "auto"})).output
    assert (typed.type, typed.status) == (f"{kind}_call", "completed")
    assert arguments.items() <= (item.get("action") or item["operation"]).items()
    streamed = events(post(qwen, "responses", sim_output=output, tools=tools, stream=True))[-2]["item"]
    assert streamed | {"id": item["id"], "call_id": item["call_id"]} == item

    answer = {"type": f"{kind}_call_output", "call_id": item["call_id"]} | result
    ask(qwen, "responses", "Done.", tools=tools, input=[*HI, item, answer])
    assert output in prompts[-1] and "a.txt" in prompts[-1]
    invalid = call(kind, **dict.fromkeys(arguments, 1))
    for botched in ({"sim_output": output, "max_output_tokens": len(output) - 16}, {"sim_output": invalid}):
        assert post(qwen, "responses", tools=tools, **botched).json()["output"][0]["status"] == "incomplete"
