"""--tenants-file: what it may hold, and what happens when it changes."""

from pathlib import Path

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.wire import BATCH, INTERACTIVE
from kvrelay.core.tenants import KEY_HOLDER, Tenant, key_digest
from kvrelay.frontend.http.api_keys import ApiKeys

V1 = Path(__file__).with_name("tenants_v1.yaml").read_text()
CODING = Tenant("coding", weight=3, priority=INTERACTIVE, cache_group="engineering")
OWNERS = {
    "a-plain-key": Tenant("ops", admin=True),
    "test": CODING,
    "test2": CODING,
    "0123": Tenant("evals", priority=BATCH, requests_per_minute=600, tokens_per_minute=2_000_000, max_concurrent=64),
}
HEAD = "version: 1\ntenants:\n"


class Watched:
    def __init__(self, folder, content, **settings):
        self.now, self.file = 0, folder / "tenants.yaml"
        self.file.write_bytes(content if isinstance(content, bytes) else content.encode())
        self.keys = ApiKeys(ServeConfig(model="m", tenants_file=str(self.file), **settings), lambda: self.now)

    def owners(self, *keys):
        self.now += 1
        return {key: self.keys.owner(key.encode()) for key in keys or OWNERS}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_version_1_opens_whole_however_it_was_saved(tmp_path, encoding, newline):
    watched = Watched(tmp_path, V1.replace("\n", newline).encode(encoding))
    assert watched.owners() == OWNERS
    assert list(watched.keys.tenants) == ["ops", "coding", "evals", "former"]


def test_values_are_read_as_people_type_them(tmp_path):
    digest = key_digest(b"k").hex().upper()
    settings = "priority: Batch, tokens_per_minute: 2_000_000, max-concurrent: 8.0, admin: no, weight: '0.5'"
    watched = Watched(tmp_path, f"{HEAD}  a: {{keys: 'SHA256:{digest} ', {settings}, requests-per-minute: null}}")
    assert watched.owners("k") == {"k": Tenant("a", False, 0.5, BATCH, None, None, 2_000_000, 8)}


def test_a_digest_is_no_key_and_a_tenants_key_is_no_admins(tmp_path):
    watched, digest = Watched(tmp_path, V1, api_key=["root", "test"]), f"sha256:{key_digest(b'test').hex()}"
    assert watched.owners("root", "test", digest, "") == {"root": KEY_HOLDER, "test": CODING, digest: None, "": None}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# nothing\n", "it is empty"),
        ("secret\n", "line 1: the file must hold"),
        ("tenants:\n  a: {keys: [secret]}", "line 1: the file must begin with `version: 1`"),
        ("\nversion: 2\ntenants: {}", "line 2: this kvrelay reads version 1"),
        (HEAD, "line 2: the file names no tenant"),
        (HEAD + "a: {keys: [secret]}", "line 3: .* indented under `tenants`"),
        (HEAD + "  - secret", "line 3: `tenants` must hold"),
        (HEAD + "\ta: {keys: [secret]}", "line 3 is not valid YAML: .* no tabs"),
        (HEAD + "  a: {keys: [secret}", "line 3 is not valid YAML"),
        (HEAD + "  a: {keys: [*secret]}", "line 3 is not valid YAML: .* needs quotes"),
        (HEAD + "  a: {keys: [secret\0]}", "line 3 has a control character"),
        (HEAD + "  a: " + "[" * 5000, "nested too deeply"),
        (HEAD + "  a: secret", "line 3: a tenant must hold"),
        (HEAD + "  a: {keys: [secret], adapters: }", "line 3: `adapters` of a must be a list"),
        (HEAD + "  a: {keys: [secret], adapters: 'x, y'}", "line 3: `adapters` of a must be a list"),
        (HEAD + "  a: {keys: [secret], adapters: [none]}", "line 3: `adapters` of a must be a list"),
        (HEAD + "  a: {weight: 2}", "line 3: a has no `keys`"),
        (HEAD + "  a:\n    keys:\n", "line 4: `keys` must be a list"),
        (HEAD + "  a: {keys: [sha256: abc]}", "line 3: .* no blank after that colon"),
        (HEAD + "  a: {keys: ['sha256:secret...']}", "line 3: .* 64 hexadecimal digits"),
        (HEAD + f"  a: {{keys: [sha256:{key_digest(b'').hex()}]}}", "line 3: .* empty key"),
        (HEAD + "  a:\n    keys: secret,secret2", "line 4: .* Write several as"),
        (HEAD + "  a: {keys: [\u201csecret\u201d]}", "line 3: .* curly quotes"),
        (HEAD + "  a: {keys: [secret]}\n  a: {keys: [b]}", "line 4: this repeats a name from line 3"),
        (HEAD + "  a: {keys: [secret]}\n  b: {keys: [secret]}", "line 4: a has this key too"),
        (HEAD + '  "a\\nb": {keys: [secret]}', "line 3: a tenant's name"),
        (HEAD + "  _api_key: {keys: [secret]}", "line 3: a tenant's name"),
        (HEAD + "  a:\n    keys: [k]\n    wieght: 2", "line 5: a has an unknown setting. Did you mean `weight`"),
        (HEAD + "  a: {keys: k, secret}", "line 3: a has an unknown setting. It takes keys"),
        (HEAD + "  a: {keys: [k], priority: high}", "line 3: `priority` of a must be interactive, standard or batch"),
        (HEAD + "  a: {keys: [k], weight: 0}", "line 3: `weight` of a"),
        (HEAD + "  a: {keys: [k], weight: nan}", "line 3: `weight` of a"),
        (HEAD + "  a: {keys: [k], max-concurrent: 0}", "line 3: .* Leave it out for no limit"),
        (HEAD + "  a: {keys: [k], tokens-per-minute: 2,000}", "line 3: a has an unknown setting"),
        (HEAD + "  a: {keys: [k], cache-group: none}", "line 3: .* Leave it out to share no cache"),
        (HEAD + "  a: {keys: None}", "line 3: .* For no keys, write"),
        (HEAD + "  a:\n    keys:\n      - ${secret}", "line 5: .* like a variable"),
        (HEAD + "  a: {keys: [!ENV secret]}", "line 3: .* like a variable"),
        (HEAD + f"  a: {{keys: [sha256={'a' * 64}]}}", "line 3: `sha256:` must be followed"),
        (HEAD + "  a: {keys: [k], tokens-per-minute: 200.000}", "line 3: .* no dot between thousands"),
        (HEAD + '  a: {keys: ["\\U99999999"]}', "stands for no character"),
        (HEAD + "  a: {keys: [k], admin: [true]}", "line 3: `admin` of a must be true or false"),
        (HEAD + "  a: {keys: [k], cache-group: 'a:b'}", "line 3: `cache-group` of a"),
    ],
    ids=lambda it: it[-40:],
)
def test_a_bad_file_stops_a_start_with_its_line_and_later_changes_nothing(tmp_path, text, words, caplog):
    with pytest.raises(StartupError, match=f"--tenants-file .*{words}") as refusal:
        Watched(tmp_path, text)
    watched = Watched(tmp_path, V1)
    watched.file.write_text(text)
    assert watched.owners() == watched.owners() == OWNERS
    assert caplog.messages == [f"{refusal.value} Its earlier tenants stay in use."]
    assert "secret" not in caplog.text.replace(str(tmp_path), "")
    assert watched.keys.problem == str(refusal.value)
    watched.file.write_text(V1.replace("a-plain-key", "next"))
    assert watched.owners("a-plain-key", "next") == {"a-plain-key": None, "next": OWNERS["a-plain-key"]}
    assert watched.keys.problem is None
