"""What a worker makes of the settings of speculation, once it knows its model's layers."""

import pytest

from kvrelay.core.errors import StartupError
from tests.workers.models.test_models import GENERIC
from tests.workers.models.tiny_families import save_family
from tests.workers.models.tiny_models import save_random
from tests.workers.parallel.groups import Group


def limits_of(folder, **flags):
    with Group(folder, 1, **flags) as group:
        group.worker.load()
        limits = group.worker.size_pool(1)[1]
    return limits.speculation, limits.takes_predictions, limits.speculation_obstacle


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    save_family(folder := tmp_path_factory.mktemp("recurrent"), "qwen3.5")
    return folder


def test_auto_drafts_from_the_context_or_with_the_model_that_is_named(llama):
    assert limits_of(llama) == ("ngram", True, "")
    assert limits_of(llama, speculative_model=str(llama)) == ("draft", True, "")
    assert limits_of(llama, speculative_method="off") == ("off", False, "")


def test_with_recurrent_layers_auto_is_off_and_says_why(recurrent):
    method, takes_predictions, obstacle = limits_of(recurrent)
    assert (method, takes_predictions) == ("off", False) and "recurrent" in obstacle
    assert limits_of(recurrent, speculative_method="off") == ("off", False, "")


def test_with_recurrent_layers_each_explicit_setting_is_refused_by_name(recurrent, llama):
    settings = {"speculative_method": "ngram", "speculative_model": str(llama), "num_speculative_tokens": 3}
    for name, value in settings.items():
        with pytest.raises(StartupError, match=f"--{name.replace('_', '-')} .*recurrent layers"):
            limits_of(recurrent, **{name: value})


def test_a_draft_model_whose_kv_cannot_share_the_blocks_is_refused(llama, recurrent, tmp_path):
    save_random(tmp_path, *GENERIC["llama with another activation"])
    for draft in (recurrent, tmp_path):
        with pytest.raises(StartupError, match=r"--speculative-model.*native decoder"):
            limits_of(llama, speculative_model=str(draft))


def test_a_model_with_only_windows_takes_no_draft_model(llama, tmp_path):
    save_family(tmp_path, "gemma 3", layer_types=["sliding_attention"] * 4)
    with pytest.raises(StartupError, match="--speculative-model needs a model with full attention"):
        limits_of(tmp_path, speculative_model=str(llama))
