"""The chart's tenants, request log and traces."""

import re
from base64 import b64decode
from pathlib import Path

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.config_sources import load_settings
from kvrelay.core.protocol.wire import PRIORITIES
from kvrelay.core.tenants import KEY_HOLDER, Tenant, TenantsFileError, key_digest, parse_tenants
from kvrelay.frontend.http.api_keys import ApiKeys
from tests.deploy.support.chart import FULL, TENANTS, Refused, Release, needs_helm

pytestmark = needs_helm


@pytest.fixture(scope="module")
def release():
    return Release("-f", TENANTS)


def source_of(release, setting):
    """The Secret and the entry behind the file that a setting names. The kubelet would not update a `subPath`."""
    file, pod = Path(release.args[setting]), release.groups["frontend"]["template"]["spec"]
    (mount,) = [it for it in release.container("frontend")["volumeMounts"] if it["mountPath"] == str(file.parent)]
    (source,) = [volume["secret"] for volume in pod["volumes"] if volume["name"] == mount["name"]]
    (item,) = source["items"]
    assert item["path"] == file.name and "subPath" not in mount
    return source["secretName"], item["key"]


def entry(release, name, key):
    return b64decode(release.objects["Secret", name]["data"][key]).decode()


def tenants_file(release):
    return entry(release, *source_of(release, "tenants-file"))


def test_large_numbers_and_keys_that_look_like_numbers_arrive_as_they_were_meant(release):
    ops = Tenant("ops", admin=True)
    coding = Tenant("coding", weight=0.5, priority=PRIORITIES.index("interactive"), cache_group="1.10")
    limits = {"requests_per_minute": 600, "tokens_per_minute": 2_000_000, "max_concurrent": 123456789012}
    evals = Tenant("007", priority=PRIORITIES.index("batch"), **limits)
    owners = {"sesame": ops, "test": evals}
    owners |= dict.fromkeys(["0123", "12345678901234567890", "1e5", "0x1F", "a<b>&'\"\\#:"], coding)
    assert parse_tenants(tenants_file(release)).by_digest == {key_digest(k.encode()): v for k, v in owners.items()}


def test_set_adds_changes_and_removes_tenants():
    changes = "tenants.ops=null,tenants.new.keys=k,tenants.new.weight=2.5,tenants.new.tokens-per-minute=30000000"
    changed = Release("-f", TENANTS, "--set", f"{changes},tenants.coding.weight=null")
    tenants = parse_tenants(tenants_file(changed)).by_name
    assert tenants.keys() == {"coding", "007", "new"}
    assert (tenants["new"], tenants["coding"].weight) == (Tenant("new", weight=2.5, tokens_per_minute=30_000_000), 1)


def test_a_file_arrives_as_it_was_typed(tmp_path):
    text = "\ufeffversion: 1\r\ntenants:\r\n  a: {keys: [0123, 12345678901234567890], max-concurrent: 2_000}  # É\r\n"
    (file := tmp_path / "tenants.yaml").write_bytes(text.encode())
    assert tenants_file(Release("--set", "model=m", "--set-file", f"tenants={file}")) == text


def test_keys_are_only_in_the_secret_which_only_frontends_mount(release):
    assert "sesame" not in release.text and "9f86d0" not in release.text
    volumes = {name: group["template"]["spec"]["volumes"] for name, group in release.groups.items()}
    assert {name for name in volumes if any("secret" in volume for volume in volumes[name])} == {"frontend"}


def test_prometheus_sends_an_admins_key_beside_the_tenants(release, tmp_path):
    files = {setting: tmp_path / setting for setting in ("api-key-file", "tenants-file")}
    for setting, file in files.items():
        file.write_text(entry(release, *source_of(release, setting)))
    keys = ApiKeys(load_settings(release.args | {setting: str(file) for setting, file in files.items()}, {}, "args"))
    scraped_with = entry(release, **release.specs("ScrapeConfig")["llm"]["authorization"]["credentials"])
    assert (keys.owner(scraped_with.encode()), keys.owner(b"0123").name) == (KEY_HOLDER, "coding")


def test_a_change_of_tenants_changes_only_the_secret(release):
    changed = Release("-f", TENANTS, "--set", "tenants.ops.keys={new},tenants.more.keys={other}")
    assert {key[0] for key in release.objects if release.objects[key] != changed.objects[key]} == {"Secret"}


def test_turning_it_all_on_changes_no_pod_and_finds_a_valid_file_in_the_old_ones():
    before = Release("--set", "model=m")
    after = Release("--set", "model=m,tenants.a.keys={k},access-log=true,otlp-traces-endpoint=collector:4317")
    assert after.cluster == before.cluster and "tenants-file" not in before.args
    assert parse_tenants(entry(before, *source_of(after, "tenants-file"))).by_digest == {}


def test_a_secret_of_the_users_is_mounted():
    named = Release("-f", FULL, "--set", "secrets.tenants.name=teams")
    assert source_of(named, "tenants-file") == ("teams", "tenants.yaml")
    assert "Secret" not in {kind for kind, _ in named.objects}


def test_tenants_beside_the_users_own_secrets_get_a_secret_to_themselves():
    assert Release("-f", FULL, "--set", "tenants.a.keys={k}").objects["Secret", "llm-generated"]["data"].keys() == {
        "tenants.yaml"
    }


def test_reused_values_that_lack_the_new_section_still_render():
    reused = Release("--set", "model=m,secrets.tenants=null,tenants.a.keys={k}")
    assert parse_tenants(tenants_file(reused)).by_name.keys() == {"a"}


def test_the_log_and_the_traces_reach_the_frontends_and_no_policy_keeps_them_from_the_collector(release):
    config = ServeConfig(**{key.replace("-", "_"): value for key, value in release.args.items()})
    assert (config.access_log, config.otlp_traces_endpoint) == (True, "http://collector.monitoring:4318")
    assert release.env("frontend")["OTEL_EXPORTER_OTLP_HEADERS"]["secretKeyRef"]["name"] == "collector"
    assert {kind for policy in release.specs("NetworkPolicy").values() for kind in policy["policyTypes"]} == {"Ingress"}


@pytest.mark.parametrize(
    ("tenants", "message"),
    [
        ("a: {weight: 2}", "tenants.a has no keys"),
        ("a: sesame", "tenants.a has no keys"),
        ("a b: {keys: [sesame]}", "A name in tenants"),
        ("a: {keys: [open sesame]}", "has a bad key"),
        ("a: {keys: ['sha256:sesame']}", "has a bad digest"),
        ("a: {keys: ['sha-256:sesame']}", "has a bad digest"),
        ("a: {keys: ['${sesame}']}", "like a variable"),
        ("a: {keys: no}", "like no key"),
        ("a: {keys: k, cache-group: none}", "tenants.a.cache-group must be"),
        ("a: {keys: k, tokens-per-minute: 20.000}", "dot between thousands"),
        ("a: {keys: [{sha256: sesame}]}", "did not read as text"),
        (f"a: {{keys: [sesame]}}, b: {{keys: ['sha256:{key_digest(b'sesame').hex()}']}}", "b has a key of tenants.a"),
        ("a: {keys: k, sesame: 1}", "unknown setting"),
        ("a: {keys: k, weight: 0}", "tenants.a.weight must be"),
        ("a: {keys: k, priority: high}", "tenants.a.priority must be"),
        ("a: {keys: k, tokens-per-minute: 2M}", "tenants.a.tokens-per-minute must be"),
        ("a: {keys: k, max-concurrent: 1, max_concurrent: 2}", "given twice"),
        ("a: {keys: [sesame", "should be a tenants file"),
    ],
)
def test_what_the_frontends_would_refuse_fails_the_install_and_shows_no_key(tenants, message):
    text = f"version: 1\ntenants: {{{tenants}}}"
    with pytest.raises(TenantsFileError):
        parse_tenants(text)
    with pytest.raises(Refused, match=re.escape(message)) as refusal:
        Release(values={"model": "m", "tenants": text})
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("tenants.a.keys={123}", "Put it in quotes"),
        ("tenants.a=null", "names no tenant"),
        ("tenants=tenants.yaml", "--set-file"),
        ("tenants-file=/tenants.yaml", "tenants-file cannot be set"),
        ("tenants.a.keys={k},secrets.tenants.name=teams", "not both"),
        ("tenants.a.keys={k},no-api-key=true", "Tenants cannot go with"),
        ("secrets.tenants.name=teams,secrets.apiKey.enabled=false", "Tenants cannot go with"),
        ("tenants.a.keys={sesame},api-key=sesame,monitoring.scrape=true", "Prometheus would get 403"),
        ("otlp-traces-endpoint=https://me:sesame@collector", "cannot hold a password"),
        ("otlp-traces-endpoint=collector", "should look like"),
    ],
)
def test_bad_values_are_refused_by_name(values, message):
    with pytest.raises(Refused, match=re.escape(message)) as refusal:
        Release("--set", f"model=m,{values}")
    assert "sesame" not in str(refusal.value)
