"""Schemathesis over a running server's own /openapi.json."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode

_LIMIT_FIELDS = {  # Of the routes that generate.
    "/v1/chat/completions": "max_tokens",
    "/v1/completions": "max_tokens",
    "/v1/responses": "max_output_tokens",
    "/v1/messages": "max_tokens",
}
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens")
AT_ONCE = 16
_BLENDS = 5
_AWKWARD = [None, True, -1, 0, 0.5, 2**31, 2**64, 1e308, 5e-324, "", "\0", "</s>", "#", [], [[]], [None], {}, {"": {}}]


@dataclass
class Findings:
    sent: Counter = field(default_factory=Counter)  # By path.
    accepted: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)

    def __str__(self):
        rows = [(path, sent, self.accepted[path]) for path, sent in self.sent.items()]
        rows.append(("all", self.sent.total(), self.accepted.total()))
        return "\n".join(f"{path:28}{sent:6} sent, {good / sent:4.0%} accepted" for path, sent, good in rows)


def fuzz(url, valid, invalid=0, seed_value=0):
    """Draws that many cases for each operation, within its schema and outside it. The second kind is slow to draw.

    A body with thirty random fields nearly always has one that is refused, which hides what the others would do.
    So a few of each body's fields are also sent inside one of the operation's examples, and most such blends
    are sent again with an awkward value somewhere in it.
    """
    findings, rng = Findings(), random.Random(seed_value)

    def request(method, path, body=None):
        """With its own client, since httpx's pool may close a connection that another thread has just taken."""
        with httpx.Client(base_url=url, timeout=120, verify=False) as http:
            return http.request(method, path, content=body)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        schema = schemathesis.openapi.from_dict(request("GET", "/openapi.json").json())
        for operation in (result.ok() for result in schema.get_all_operations()):
            content = operation.definition.raw.get("requestBody", {}).get("content", {}).get("application/json", {})
            examples = [example["value"] for example in content.get("examples", {}).values()]
            modes = {GenerationMode.POSITIVE: valid, GenerationMode.NEGATIVE: invalid}
            sent = []
            for mode, count in modes.items() if examples else [(GenerationMode.POSITIVE, valid // 10 + 1)]:
                for case in _draw(operation.as_strategy(generation_mode=mode), count, seed_value):
                    for body in _bodies(case, examples, rng):
                        reply = pool.submit(request, case.method, case.formatted_path, body)
                        sent.append((case, body, reply))
            for case, body, reply in sent:
                _record(operation, case, body, reply, findings)
    return findings


def _draw(strategy, count, seed_value):
    if not count:
        return []
    cases = []

    @seed(seed_value)
    @settings(max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(strategy)
    def collect(case):
        cases.append(case)

    collect()
    return cases


def _bodies(case, examples, rng):
    if not examples:
        return [None]
    if not isinstance(body := case.body, dict):
        return [body if isinstance(body, bytes) else json.dumps(body, default=str).encode()]
    bodies = [body]
    for _ in range(_BLENDS):
        fields = rng.sample(sorted(body), min(len(body), rng.randint(1, 3)))
        streamed = {"stream": True} if case.path in _LIMIT_FIELDS and rng.random() < 0.3 else {}
        bodies.append(rng.choice(examples) | streamed | {name: body[name] for name in fields})
    bodies += [spoil(blend, rng) for blend in bodies[2:]]
    return [json.dumps(_brief(body, case.path), default=str).encode() for body in bodies]


def _brief(body, path):
    """A random model writes until its limit, so a limit that is missing or only long becomes a short one."""
    if path in _LIMIT_FIELDS and body.get(_LIMIT_FIELDS[path]) is None:
        body = body | {_LIMIT_FIELDS[path]: 4}
    return body | {name: 4 for name in _LENGTH_FIELDS if type(body.get(name)) is int and 4 < body[name] < 1024}


def spoil(value, rng, depth=0):
    if not value or not isinstance(value, dict | list) or (depth and rng.random() < 0.25):
        return rng.choice(_AWKWARD)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = spoil(value[key], rng, depth + 1)
    return copy


def _record(operation, case, body, reply, findings):
    try:
        response = reply.result()
    except httpx.TransportError as error:
        fault = repr(error)
    else:
        findings.accepted[operation.path] += response.is_success
        fault = fault_in(operation, response)
    findings.sent[operation.path] += 1
    if fault:
        findings.faults.append(f"{case.method} {case.formatted_path} {body!r:.2000}\n    {fault:.500}")


def fault_in(operation, response):
    if response.is_server_error:
        return f"{response.status_code} {response.text}"
    if response.headers["content-type"].startswith("text/event-stream"):
        last = response.text.rstrip().rpartition("\n\n")[2]
        ends = ("data: [DONE]", "event: message_stop", "event: response.completed", "event: response.incomplete")
        return None if last.startswith(ends) else f"The stream ended with {last}"
    if str(response.status_code) not in operation.definition.raw["responses"]:
        return f"The status {response.status_code} is not in the schema."
    return None if operation.is_valid_response(response) else f"The reply is not as in the schema: {response.text}"
