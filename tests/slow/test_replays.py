"""Any reply of any family, cut at any token, is taken back."""

import pytest

from kvrelay.frontend.families.registry import load_registry
from tests.e2e.api.test_history import replay_every_cut
from tests.frontend.families.test_reasoning import whole_reply
from tests.frontend.families.tool_examples import first_example
from tests.support.checkpoints import K3_TOKENS, SHARED_TEMPLATES, TURNS, Preprocessed, make_checkpoint
from tests.support.threads import sim_cluster

REGISTRY = load_registry()


def check(folder, template, markers, **flags):
    make_checkpoint(folder, None, template, sorted({*markers}))
    with sim_cluster(folder, prefill=0, strict_requests=True, **flags) as server:
        family = Preprocessed(folder, **flags).family
        output = whole_reply(family.reasoning).removesuffix("<|return|>") if family.reasoning else "done"
        output += first_example((family.tool_format or family.taught_format).name).one
        replay_every_cut(server, output, stride=1)


@pytest.mark.parametrize("path", sorted(SHARED_TEMPLATES.glob("*.jinja")), ids=lambda path: path.stem)
def test_with_each_public_template(tmp_path, path):
    check(tmp_path, path.read_text(), [], serving_extension="gpt_oss" if "gpt-oss" in path.name else None)


@pytest.mark.parametrize("name", REGISTRY.reasoning_parsers)
def test_with_each_reasoning_parser(tmp_path, name):
    markers = K3_TOKENS if name == "kimi_k3" else REGISTRY.reasoning_parsers[name].markers
    check(tmp_path, TURNS, markers, reasoning_parser=name)


@pytest.mark.parametrize("name", REGISTRY.tool_formats)
def test_with_each_tool_format(tmp_path, name):
    check(
        tmp_path, TURNS, K3_TOKENS if name == "kimi_k3" else REGISTRY.tool_formats[name].markers, tool_call_parser=name
    )
