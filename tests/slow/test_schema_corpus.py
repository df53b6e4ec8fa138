"""Schemas from real projects as a `response_format`, over HTTP, with their examples as the model's output."""

import json

import httpx
import pytest

from tests.support.paths import SHARED_DATA
from tests.support.threads import sim_cluster

CORPUS = SHARED_DATA / "schemas/jsonschemabench.jsonl"


@pytest.mark.skipif(not CORPUS.is_file(), reason="the public schemas are absent")
def test_real_schemas_are_accepted_and_no_invalid_example_ends_normally(smollm):
    cases = [json.loads(line) for line in CORPUS.read_text().splitlines()]
    accepted, returned, invalid, escaped, checked = 0, 0, 0, 0, 0
    with sim_cluster(smollm.path, prefill=0) as server, httpx.Client(timeout=60, verify=False) as http:

        def ask(schema, example):
            text = json.dumps(example, ensure_ascii=False)
            output = {"type": "json_schema", "json_schema": {"name": "out", "schema": schema}}
            body = {"messages": [{"role": "user", "content": "Hi"}], "sim_output": text, "response_format": output}
            return text, http.post(f"{server.url}/v1/chat/completions", json=body)

        for case in cases:
            text, reply = ask(case["schema"], case["valid"][0])
            accepted += reply.status_code != 400
            if reply.status_code == 200 and reply.json()["choices"][0]["message"]["content"] == text:
                returned += 1
            else:
                print(case["name"], reply.text)
            for example in case["invalid"]:
                _, reply = ask(case["schema"], example)
                invalid += 1
                escaped += reply.status_code == 200
                checked += "invalid_output" in reply.text
    print(f"Of {len(cases)} schemas, {accepted} were accepted and {returned} gave their valid example back.")
    print(f"Of {invalid} invalid examples, {escaped} ended normally, and {checked} were caught only by the check.")
    assert accepted >= 0.98 * len(cases) and returned >= 0.97 * len(cases) and not escaped
