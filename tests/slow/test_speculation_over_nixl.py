"""A draft model's KV crosses between workers of one rank and of two over NIXL, as it does over TCP."""

import sys

import pytest

from tests.workers.parallel import test_speculation as over_tcp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NIXL exists only for Linux")

folder, plain, by_size = over_tcp.folder, over_tcp.plain, over_tcp.by_size
test_a_hand_off = over_tcp.test_a_hand_off_brings_the_draft_models_kv
test_a_pull = over_tcp.test_the_draft_models_kv_comes_back_from_the_cache_from_the_host_and_from_a_peer


@pytest.fixture(scope="module")
def transfer():
    return "nixl"
