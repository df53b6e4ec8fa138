"""A model sees all of a tool, whatever its template would hide."""

import json
import re
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.chat_templates import every_template, own_and_public, preprocessor
from tests.support.checkpoints import HI, SHARED_TEMPLATES, TIDE, Preprocessed, make_checkpoint, needs_templates

GPT_OSS, GEMMA = "openai-gpt-oss-120b", "google-gemma-4-31B-it"
STRING, NULL = {"type": "string"}, {"type": "null"}


def object_of(**properties):
    return {"type": "object", "properties": properties}


def tool(parameters):
    return {"type": "function", "function": {"name": "book", "description": "Books.", "parameters": parameters}}


BERTH = object_of(quayside=STRING, draught={"type": "integer"}) | {"required": ["quayside", "draught"]}


# In these schemas, the model must see each word that begins with x_, and each number from 7000 to 7999.
class Crew(BaseModel):
    """x_crew_doc"""

    x_rank: Literal["x_mate", "x_bosun"] = Field(description="x_rank_doc")
    x_juniors: list["Crew"] = []


class Sloop(BaseModel):
    kind: Literal["x_sloop"]
    x_masts: int = Field(ge=7001, description="x_masts_doc")


class Tug(BaseModel):
    kind: Literal["x_tug"]
    type: str = Field(description="x_tug_type")


class Voyage(BaseModel):
    """x_voyage_doc"""

    x_crew: Crew = Field(description="x_crew_field")
    x_ship: Annotated[Sloop | Tug, Field(discriminator="kind")]
    x_escort: Tug | None = None
    x_fleet: list[Sloop] = Field(max_length=7002)
    x_by_port: dict[str, Sloop]
    x_tide: Literal["x_springs", "x_neaps"] | None = None
    x_level: Literal[7003, 7004] = 7003
    x_days: int | None = Field(7005, lt=7006)
    x_code: str = Field("x_default", pattern="x_pattern")
    x_pair: tuple[Literal["x_first"], int]
    x_flags: set[Literal["x_red", "x_green"]]
    x_anything: Any
    x_loose: dict[str, Any]


KEYWORDS = ["description", "type", "properties", "required", "nullable", "items", "keys", "enum", "default", "name"]
NAMED_AS_KEYWORDS = object_of(**{name: STRING | {"description": f"x_{name}"} for name in KEYWORDS})
SCHEMAS = {
    "pydantic": Voyage.model_json_schema(),
    "a recursive root": Crew.model_json_schema(),
    "zod": object_of(
        x_home=object_of(x_quay=STRING | {"description": "x_quay_doc"}, x_depth={"type": "integer", "minimum": 7001}),
        x_away={"anyOf": [{"$ref": "#/properties/x_home"}, NULL]},
        x_side={"anyOf": [STRING | {"const": "x_fore"}, STRING | {"const": "x_aft"}]},
        x_tide={"type": ["string", "null"], "enum": ["x_springs", None]},
        x_both={"allOf": [object_of(x_left=STRING), object_of(x_right=STRING)]},
        x_pair={"type": "array", "items": [{"const": "x_first"}, STRING]},
        x_again={"$ref": "#"},
        x_never={"not": {}},
    ),
    "draft 7": {
        "allOf": [{"$ref": "#/definitions/a~1b"}, object_of(x_own={"$ref": "#anchored"})],
        "definitions": {"a/b": object_of(x_inherited=STRING), "c": {"$id": "#anchored", "enum": ["x_anchored"]}},
    },
    "a union at the root": {"anyOf": [object_of(x_one=STRING), object_of(x_other=STRING)]},
    "booleans and no types": {"properties": {"x_yes": True, "x_no": False, "x_bare": {"enum": ["x_only"]}}},
    "keywords as names": NAMED_AS_KEYWORDS,
    "keywords as inner names": object_of(x_list={"type": "array", "items": NAMED_AS_KEYWORDS}),
    "overlapping": object_of(
        x_both={"allOf": [{"type": "integer", "minimum": 7001}, {"minimum": 7002}]},
        x_either={"anyOf": [STRING, {"type": "integer"}, NULL]},
        x_untyped={"properties": {"x_inner": STRING}},
    ),
    "malformed": object_of(
        x_old={"type": "object", "properties": {"x_inner": STRING}, "required": True},
        x_odd={"type": {"x_type": 1}, "description": ["x_listed"], "enum": "x_enum", "oneOf": 7001},
        x_bare="x_string",
        x_lost={"$ref": "#/x_nowhere"},
    ),
}


@every_template
def test_all_of_a_schema_is_in_the_prompt(name):
    for title, schema in SCHEMAS.items():
        if title == "malformed" and ("Coder" in name or "Nemotron" in name):
            continue  # They print every keyword as it is, and nothing for a parameter that is no schema.
        prompt = preprocessor(name).prompt(tools=[tool(schema)])
        assert {word for word in re.findall(r"x_\w+|7\d{3}", json.dumps(schema)) if word not in prompt} == set(), title


@every_template
def test_a_tool_needs_no_description_or_parameters(name):
    for fields in (
        {},
        {"description": None, "parameters": None},
        {"parameters": {}},
        {"parameters": {"type": "object"}},
    ):
        prompt = preprocessor(name).prompt(tools=[{"type": "function", "function": {"name": "bare"} | fields}])
        assert "bare" in prompt and "None" not in prompt


@pytest.mark.parametrize(
    "name", ["harmony", "declaring", *(pytest.param(n, marks=needs_templates) for n in (GPT_OSS, GEMMA))]
)
@pytest.mark.parametrize(
    ("sent", "plain"),
    [
        (object_of(berth={"$ref": "#/$defs/Berth"}) | {"$defs": {"Berth": BERTH}}, object_of(berth=BERTH)),
        ({"$ref": "#/definitions/Berth", "definitions": {"Berth": BERTH}}, BERTH),
        (object_of(berth={"allOf": [BERTH], "description": "d"}), object_of(berth=BERTH | {"description": "d"})),
        (object_of(side={"const": "fore"}), object_of(side=STRING | {"enum": ["fore"]})),
        (
            object_of(tide={"anyOf": [STRING | {"enum": ["springs", "neaps"]}, NULL]}),
            object_of(tide=STRING | {"enum": ["springs", "neaps"], "nullable": True}),
        ),
    ],
)  # fmt: skip
def test_a_schema_is_shown_as_its_plain_equivalent_would_be(name, sent, plain):
    assert preprocessor(name).prompt(tools=[tool(sent)]) == preprocessor(name).prompt(tools=[tool(plain)])


@own_and_public("declaring", GEMMA)
def test_a_parameter_named_as_a_keyword_is_shown_as_any_other(name):
    def prompt(first, second):
        properties = {first: STRING | {"description": "marlinspike"}, second: STRING | {"description": "binnacle"}}
        return preprocessor(name).prompt(tools=[tool(object_of(**properties) | {"required": [first, second]})])

    assert prompt("description", "type") == prompt("AAA", "BBB").replace("AAA", "description").replace("BBB", "type")


@own_and_public("declaring", GEMMA)
def test_an_open_objects_keywords_do_not_pass_for_its_properties(name):
    schema = object_of(options={"type": "object", "title": "Options", "additionalProperties": True, "x-order": 1})
    assert not re.search("title|additionalProperties|x-order", preprocessor(name).prompt(tools=[tool(schema)]))


def test_what_has_no_place_goes_into_the_nearest_description_that_is_shown():
    schema = object_of(berth=object_of(draught={"type": "integer", "minimum": 3}) | {"description": "Where."})
    note = '(schema: {"properties": {"draught": {"minimum": 3}}})'
    assert f"/* Where. {note} */berth?: {{draught?: integer;}};" in preprocessor("harmony").prompt(tools=[tool(schema)])
    assert 'draught:{integer,(schema: {"minimum": 3})}' in preprocessor("declaring").prompt(tools=[tool(schema)])


@every_template
def test_a_tool_that_is_shown_whole_is_rendered_as_in_transformers(name):
    schema = object_of(
        side=STRING | {"enum": ["fore", "aft"], "description": "Which.", "title": "Side"},
        berth=BERTH | {"additionalProperties": False},
        names={"type": "array", "items": STRING},
        stops={"type": "array", "items": object_of(at=STRING)},
    )
    tools = [TIDE, tool(schema | {"$schema": "http://json-schema.org/draft-07/schema#"})]
    template = preprocessor(name).family.templates.choose()
    if name == "demanding" or "tools" not in template.variables:
        tools = [tool(object_of(side=STRING | {"description": "Which."}))] if name == "demanding" else []
    [expected], _ = render_jinja_template(
        [HI], tools, chat_template=template.source, add_generation_prompt=True, bos_token="<s>", eos_token="</s>"
    )
    assert preprocessor(name).prompt(tools=tools) == expected


@pytest.mark.parametrize("name", ["harmony", "declaring"])
@pytest.mark.parametrize("uses", ["a", "ab"])
def test_definitions_that_multiply_or_chain_stay_in_proportion(name, uses):
    def level(at):
        return object_of(**{use: {"$ref": f"#/$defs/d{at + 1}"} for use in uses})

    schema = level(-1) | {"$defs": {f"d{at}": level(at) for at in range(80)} | {"d80": object_of(bottom=STRING)}}
    prompt = preprocessor(name).prompt(tools=[tool(schema)])
    assert "bottom" in prompt and len(prompt) < 6 * len(json.dumps(schema))


def test_a_schema_that_a_template_refuses_in_any_form_is_described(tmp_path):
    template = (
        "{% for t in tools or [] %}{{ t.function.description }}"
        "{{ raise_exception('Too many.') if t.function.parameters.properties | length > 1 }}"
        "{{ t.function.parameters | tojson }}{% endfor %}"
    )
    prompt = Preprocessed(make_checkpoint(tmp_path, None, template), tool_call_parser="hermes").prompt(
        tools=[tool(BERTH)]
    )
    assert prompt.startswith(f"Books. (schema: {json.dumps(BERTH)})")


def texts_of(schema, root, seen):
    """The names, descriptions and choices that a value of `schema` can meet."""
    if isinstance(schema, list):
        return [text for part in schema for text in texts_of(part, root, seen)]
    if not isinstance(schema, dict) or id(schema) in seen:
        return []
    seen.add(id(schema))
    properties = schema.get("properties", {})
    parts = [*properties.values(), *map(schema.get, ("items", "anyOf", "oneOf", "allOf", "additionalProperties"))]
    if definition := re.fullmatch(r"#/(definitions|\$defs)/([^/]+)", str(schema.get("$ref"))):
        parts.append(root.get(definition[1], {}).get(definition[2]))
    own = [*properties, schema.get("description"), schema.get("pattern"), *schema.get("enum", ())]
    return [text.strip() for text in own if isinstance(text, str)] + texts_of(parts, root, seen)


@needs_templates
@pytest.mark.parametrize("name", [GPT_OSS, GEMMA, "Qwen3-Coder", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"])
def test_schemas_from_real_projects_are_shown_whole(name):
    for line in (SHARED_TEMPLATES.parent / "schemas/jsonschemabench.jsonl").read_text().splitlines():
        schema = json.loads(line)["schema"]
        prompt = preprocessor(name).prompt(tools=[tool(schema)])
        texts = texts_of(schema, schema, set())
        assert [t for t in texts if t not in prompt and json.dumps(t, ensure_ascii=False)[1:-1] not in prompt] == []
