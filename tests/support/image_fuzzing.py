"""Conversations with sound and faulty images, for each API and model name, and the status that each is due.

A schema cannot draw a picture, so Schemathesis gets no further than "not base64".
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
import schemathesis

from tests.support.fuzzing import AT_ONCE, Findings, fault_in, spoil
from tests.support.pictures import claiming_size, data_url, quadrants, saved

GOOD, BAD, EITHER = {200}, {400}, {200, 400}
_BASE64 = re.compile(r"[A-Za-z0-9+/]{60,}")
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_TEXTS = ["Look.", "", " ", "<|vision_start|><|image_pad|><|vision_end|>", "<image>", "\0", "\U0001f30a" * 9]
_WRONG_NAMES = ["{} ", "{}\0", "../{}", "{}/", "{0},{0}", "{}=a", "x" * 5000 + "{}"]


class Source(NamedTuple):
    url: str
    statuses: set  # If it is in the newest user message. Anywhere else it never fails a request.


class Sources:
    """Every URL leads to one of two servers of the test's: `host` is allowed, and `private` is not."""

    def __init__(self, rng, host, private, local_file):
        self._rng = rng
        host.routes |= {
            "/good": (sound := saved(quadrants())),
            "/cut": sound[:60],
            "/huge": claiming_size("PNG", 60000, 60000),
            "/long": (200, {"Content-Length": 10**12}, b""),
            "/moved": (302, {"Location": "/good"}, b""),
            "/loop": (302, {"Location": "/loop"}, b""),
            "/away": (302, {"Location": f"{private.url}/good"}, b""),
            "/local": (302, {"Location": local_file.as_uri()}, b""),
        }
        local_file.write_bytes(sound)
        self._fetched = [Source(host.url + path, GOOD if path in ("/good", "/moved") else BAD) for path in host.routes]
        self._refused = [f"{private.url}/good", f"http://{host.domain}@{private.domain}/good", f"{host.url}/missing"]
        self._refused += [local_file.as_uri(), str(local_file), "", "data:", "data:image/png;base64,", "data:,\ud800"]
        self._refused += [data_url(sound)[:-41], data_url(b"%PDF-1.7"), data_url(saved(quadrants(), "TIFF"))]
        self._refused += [data_url(claiming_size(format, 60000, 60000)) for format in _FORMATS]

    def draw(self):
        rng = self._rng
        match rng.choices(["sound", "fetched", "refused", "mutated", "thin"], [10, 3, 3, 3, 1])[0]:
            case "sound":
                return Source(data_url(self._file(), rng.choice(["image/png", "image/jpg", "text/plain", ""])), GOOD)
            case "fetched":
                return rng.choice(self._fetched)
            case "refused":
                return Source(rng.choice(self._refused), BAD)
            case "mutated":
                data = bytearray(self._file())
                for _ in range(rng.randint(1, 4)):
                    data[rng.randrange(min(len(data), rng.choice([40, 10**6])))] = rng.randrange(256)
                return Source(data_url(data), EITHER)
        return Source(data_url(saved(quadrants(*rng.sample([1, rng.choice([200, 201, 60000])], 2)))), EITHER)

    def _file(self):
        """Few enough differ that many are found in a cache."""
        rng = self._rng
        image = quadrants(*(rng.choice([1, 3, 32, 150]) for _ in "wh"))
        format, mode = rng.choice([("JPEG", "CMYK"), ("PNG", "LA"), ("PNG", "P"), *((it, "RGB") for it in _FORMATS)])
        (exif := image.getexif())[0x112] = rng.choice([1, 6])
        return saved(image.convert(mode), format, exif=exif)


def _chat(turns):
    messages = []
    for index, (role, parts) in enumerate(turns):
        content = [
            {"type": "image_url", "image_url": {"url": it.url}} if isinstance(it, Source) else _text(it) for it in parts
        ]
        if role == "tool":
            call = {"id": f"call_{index}", "type": "function", "function": {"name": "look", "arguments": "{}"}}
            messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": role, "content": content} | ({"tool_call_id": call["id"]} if role == "tool" else {}))
    return {"messages": messages}


def _responses(turns):
    items = []
    for index, (role, parts) in enumerate(turns):
        kind = "output_text" if role == "assistant" else "input_text"
        content = [
            {"type": "input_image", "image_url": it.url} if isinstance(it, Source) else _text(it, kind) for it in parts
        ]
        if role == "tool":
            items.append({"type": "function_call", "call_id": f"call_{index}", "name": "look", "arguments": "{}"})
            items.append({"type": "function_call_output", "call_id": f"call_{index}", "output": content})
        else:
            items.append({"role": role, "content": content})
    return {"input": items}


def _messages(turns):
    messages = []
    for index, (role, parts) in enumerate(turns):
        content = [
            {"type": "image", "source": _source(it.url)} if isinstance(it, Source) else _text(it) for it in parts
        ]
        if role == "tool":
            use = {"type": "tool_use", "id": f"toolu_{index}", "name": "look", "input": {}}
            messages.append({"role": "assistant", "content": [use]})
            role, content = "user", [{"type": "tool_result", "tool_use_id": use["id"], "content": content}]
        messages.append({"role": role, "content": content})
    return {"messages": messages}


def _text(text, kind="text"):
    return {"type": kind, "text": text}


def _source(url):
    header, is_base64, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "base64", "media_type": header, "data": data} if is_base64 else {"type": "url", "url": url}


ROUTES = {  # With the field that limits the reply, if there is one.
    "/v1/chat/completions": (_chat, "max_tokens"),
    "/v1/responses": (_responses, "max_output_tokens"),
    "/v1/messages": (_messages, "max_tokens"),
    "/tokenize": (_chat, None),
    "/v1/responses/input_tokens": (_responses, None),
    "/v1/messages/count_tokens": (_messages, None),
}


def _conversation(rng, sources, max_images):
    """Returns its turns, and the statuses that are right for it."""

    def parts():
        count = rng.choices([0, 1, 2, max_images, max_images + 1], [2, 10, 4, 1, 1])[0]
        drawn = [*(sources.draw() for _ in range(count)), *rng.sample(_TEXTS, rng.randint(0, 2)), "Well?"]
        return rng.sample(drawn, len(drawn))

    turns = []
    for _ in range(rng.randint(1, 3)):
        turns += [("user", parts()), *(("tool", parts()) for _ in range(rng.choice([0, 0, 1, 2])))]
        turns.append(("assistant", ["I see."]))
    role, last = turns[-2]
    new = [part.statuses for part in last if isinstance(part, Source) and role == "user"]
    return turns[:-1], BAD if BAD in new or len(new) > max_images else EITHER if EITHER in new else GOOD


def _case(rng, sources, names, max_images):
    path = rng.choice(list(ROUTES))
    (write, limit), (turns, statuses) = ROUTES[path], _conversation(rng, sources, max_images)
    body = write(turns) | {"model": rng.choice(names)}
    body |= {limit: 4, "stream": rng.random() < 0.3} if limit else {}
    if (chance := rng.random()) < 0.08:
        body["model"] = rng.choice(_WRONG_NAMES).format(body["model"])
        statuses = {404} | statuses - GOOD
    elif chance < 0.35:
        body, statuses = spoil(body, rng), {200, 400, 404}
    return path, json.dumps(body), statuses


def fuzz_images(url, sources, names, max_images, count, rng):
    """`names` are the base model's and its adapters'."""
    findings, cases = Findings(), [_case(rng, sources, names, max_images) for _ in range(count)]
    schema = schemathesis.openapi.from_dict(httpx.get(f"{url}/openapi.json").json())

    def post(case):
        return httpx.post(url + case[0], content=case[1], timeout=120, verify=False)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        for (path, body, statuses), response in zip(cases, pool.map(post, cases), strict=True):
            findings.sent[path] += 1
            findings.accepted[path] += response.is_success
            is_due = response.status_code in statuses
            wrong = None if is_due else f"{response.status_code} in place of {statuses}: {response.text}"
            if fault := wrong or fault_in(schema[path]["POST"], response):
                findings.faults.append(f"POST {path} {_BASE64.sub('...', body):.2000}\n    {fault:.500}")
    return findings
