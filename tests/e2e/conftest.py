from contextlib import ExitStack

import pytest

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from tests.support.checkpoints import QWEN, make_checkpoint
from tests.support.threads import sim_cluster


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("tiny"), TINY_LLAMA))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A cluster whose model writes its own `<think>`, and calls tools in the Hermes format."""
    template = QWEN.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    template = "{{ tools | tojson }}" + template.replace("{{ tools | tojson }}", "")
    folder = make_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen3", template, ["<think>", "</think>"])
    with sim_cluster(folder, tool_call_parser="hermes", served_model_name="local", disagg="always") as cluster:
        yield cluster


@pytest.fixture
def serve(tmp_path):
    """Starts a `sim_cluster` on a checkpoint with that template."""
    with ExitStack() as stack:

        def serve(model_type, template, specials=(), files=None, **flags):
            folder = make_checkpoint(tmp_path, model_type, template, specials, files)
            return stack.enter_context(sim_cluster(folder, **flags))

        yield serve
