"""SmolLM2 under assorted schemas, sampled hot, across the hand-off."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema

from kvrelay.benchmarks.harness.server import serve
from tests.support.clients import client, wait_until_idle

WORD = {"type": "string", "maxLength": 12}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(name=WORD, age=SMALL),
    record(colour={"enum": ["red", "grün", "青"]}, sure={"type": "boolean"}),
    {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 4},
    record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"}),
    record(day={"type": "string", "format": "date"}, note={"type": ["string", "null"], "maxLength": 8}),
    record(value={"anyOf": [SMALL, WORD, {"const": None}]}),
    record(home={"$ref": "#/$defs/place"}) | {"$defs": {"place": record(city=WORD, floor=SMALL)}},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    record(pets={"type": "array", "items": record(kind={"enum": ["cat", "dog"]}), "minItems": 1, "maxItems": 2}),
    record(step={"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0, "maximum": 100}, extra=WORD)
    | {"required": ["step"]},
]


def test_100_sampled_replies_are_all_valid(smollm):
    with serve(str(smollm.path), "--disagg", "always") as server:
        api = client(server)

        def ask(seed):
            schema = SCHEMAS[seed % len(SCHEMAS)]
            reply = api.chat.completions.create(
                model="",
                messages=[{"role": "user", "content": "Make up an example."}],
                response_format={"type": "json_schema", "json_schema": {"name": "example", "schema": schema}},
                temperature=1.2,
                seed=seed,
                max_tokens=400,
            )
            assert reply.choices[0].finish_reason == "stop" and reply.kvrelay["prefill_worker"]
            value = json.loads(reply.choices[0].message.content)
            jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
            return json.dumps(value)

        with ThreadPoolExecutor(50) as threads:
            assert len(set(threads.map(ask, range(100)))) > 60
        wait_until_idle(server)
