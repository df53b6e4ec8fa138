"""The worked pages' commands and values are accepted, and ask for the GPUs that the pages say."""

import re
import shlex

import pytest
import yaml

from kvrelay.cli.commands import serve as serve_command
from kvrelay.core.config_sources import load_settings
from kvrelay.core.process import streams
from tests.cli.scripted import kvrelay
from tests.deploy.support.chart import Release, needs_helm
from tests.support.paths import ROOT

every_page = pytest.mark.parametrize(("page", "gpus"), [("gpt-oss.md", 8), ("deepseek.md", 32)])


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", (ROOT / "docs/deploying" / page).read_text(), re.M | re.S)


def devices(config):
    assert config.engine == "vllm"
    return config.count_devices(config.prefill, config.decode)


@every_page
def test_the_commands(page, gpus, monkeypatch):
    served = []
    monkeypatch.setattr(serve_command, "run_cluster", lambda config: served.append(config) or 0)
    monkeypatch.setattr(streams, "make_output_lossy", lambda: None)
    commands = re.findall("kvrelay (serve .*)", "".join(blocks(page, "sh")).replace("\\\n", ""))
    for command in commands:
        kvrelay(*shlex.split(command))
    assert list(map(devices, served)) == [gpus] * len(commands) != []


def test_the_serve_config():
    (args,) = [it["args"] for it in map(yaml.safe_load, blocks("deepseek.md", "yaml")) if "args" in it]
    assert devices(load_settings(args, {}, "the page")) == 32


@needs_helm
@every_page
def test_the_values(page, gpus):
    release = Release(values=yaml.safe_load(blocks(page, "yaml")[0]))
    assert devices(load_settings(release.args, {}, "the page")) == gpus
    pods = [(it.get("replicas"), it["rayStartParams"]["num-gpus"]) for it in release.groups.values()]
    assert sum(count for count, each in pods if each == "8") * 8 == gpus
