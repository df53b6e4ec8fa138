import json

import pytest

from kvrelay.core.tenants import key_digest, parse_tenants
from tests.cli.scripted import kvrelay


@pytest.mark.parametrize("tenant", ["coding", "007", "null", "a.b-c_d"])
def test_the_printed_line_admits_the_printed_key(tenant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = kvrelay("key", tenant)
    printed = dict(line.split(": ") for line in result.stdout.splitlines())
    line = result.stderr.splitlines()[-1]
    tenants = parse_tenants(f"version: 1\ntenants:\n{line}\n")
    assert tenants.by_digest[key_digest(printed["key"].encode())].name == tenant
    assert printed["digest"] in line and printed["key"] not in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_each_key_is_new_and_json_has_both_forms():
    first, second = (json.loads(kvrelay("key", "ops", "--json").stdout) for _ in range(2))
    assert first["key"] != second["key"]
    assert first == {
        "tenant": "ops",
        "key": first["key"],
        "digest": f"sha256:{key_digest(first['key'].encode()).hex()}",
    }


@pytest.mark.parametrize("tenant", ["", "a b", "_ops", "ops\n", "x" * 64])
def test_a_name_that_the_file_would_refuse_gets_no_key(tenant):
    result = kvrelay("key", tenant)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "letters, digits" in result.stderr
