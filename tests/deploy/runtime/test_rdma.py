"""What `kvrelay doctor` says of RDMA cards. tests/slow/test_doctor.py asks NIXL's own libibverbs about them."""

import pytest

from kvrelay.cli.commands.doctor import findings
from kvrelay.core.protocol.membership import Link, Member, Membership
from kvrelay.kvtransfer.rdma import cards
from tests.deploy.support.rdma_cards import write_cards

FACTS = {
    "dtype": "bfloat16", "hardware": "H100", "niceness": "0", "ucx": "", "memlock": "8 MiB", "visible gpus": "",
    "rdma": "uverbs0", "rdma missed": "",
}  # fmt: skip


def test_only_the_cards_that_a_container_was_given_are_listed(tmp_path, monkeypatch):
    write_cards(tmp_path, mlx5_0="mlx5_core", rdmap16s27="efa", bnxt_re0="bnxt_en")
    (tmp_path / "infiniband/uverbs2").rename(tmp_path / "infiniband/uverbs9")  # Which sysfs does not have.
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path / "sys"))
    assert cards(tmp_path / "infiniband") == {"mlx5_0": "mlx5_core", "rdmap16s27": "efa"}
    assert cards(tmp_path / "absent") == {}


@pytest.mark.parametrize(("worker", "end"), [("p", "source"), ("d", "reader")])
def test_a_card_that_nixl_misses_is_named_as_the_cause_of_a_slow_link(worker, end):
    workers = [
        Member("p", "prefill", "ready", "a", device="cuda:0"),
        Member("d", "decode", "ready", "b", device="cuda:0"),
    ]
    cluster = Membership(workers, links=[Link("p", "d", "nixl", 0.5, "is slow")])
    facts = {"p": FACTS, "d": FACTS, worker: FACTS | {"rdma missed": "rdmap16s27 (efa)"}}
    note, advice = (it for it in findings(cluster, facts) if "rdmap16s27 (efa)" in it.text)
    assert (note.subject, advice.subject) == (worker, "p to d")
    assert f"no driver for the {end}'s" in advice.text
