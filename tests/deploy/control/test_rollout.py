"""The controller's side of changes that fail, are interrupted or meet each other."""

import asyncio
import random
from functools import partial, wraps

import pytest

from kvrelay.deploy.control.controller import Controller
from kvrelay.deploy.launch.launch_config import prepare
from tests.deploy.support import virtual_time
from tests.deploy.support.control import Control
from tests.support.adapters import quick_adapter
from tests.support.checkpoints import make_checkpoint

OLD = [("decode", "ready", None), ("prefill", "ready", None)]
BROKEN = "A new worker could not start: It is broken. The old settings serve on."


@pytest.fixture
def control(monkeypatch, tmp_path):
    return partial(Control, monkeypatch.setattr, str(make_checkpoint(tmp_path)))


def on_loop(test):
    return wraps(test)(lambda **fixtures: virtual_time.run(test(**fixtures)))


def is_new(entry, config):
    return config.kv_blocks is not None


@on_loop
async def test_nobody_learns_that_a_new_cluster_is_fit_before_its_links_are_measured(control):
    cluster = control(transport="tcp", require_fast_transfer=True)
    starting = asyncio.create_task(cluster.controller.start(False))
    while (settings := await cluster.controller.settings()) is None:  # noqa: ASYNC110
        await asyncio.sleep(0)
    assert "TCP" in settings.unfit and await starting


@on_loop
async def test_requiring_fast_transfer_is_refused_where_it_would_make_a_ready_cluster_unready(control):
    cluster = control(transport="nixl", fast_transfer_gb_per_s=2)
    assert "slower than 2 GB/s" in await cluster.apply(require_fast_transfer=True)
    assert await cluster.apply(require_fast_transfer=True, fast_transfer_gb_per_s=0.5) is None
    assert cluster.roster.unfit is None


@on_loop
async def test_an_undo_neither_opens_the_api_nor_brings_a_key_back(control):
    cluster = control()
    await cluster.apply(api_key="first")
    assert "only of the keys" in await cluster.undo()
    await cluster.apply(api_key="second", router="random")
    assert await cluster.undo() is None
    assert (cluster.roster.config.api_key, cluster.roster.config.router) == ("second", "kv")


@on_loop
async def test_an_undo_is_of_the_last_change_alone_and_a_second_follows_it(control):
    cluster = control()
    await cluster.apply(router="random")
    await cluster.controller.scale(None, 3)
    await cluster.apply(decode=1)
    assert await cluster.undo() is None and len(cluster.workers) == 4 and cluster.roster.config.router == "random"

    await cluster.apply(kv_blocks=7, decode=1)
    await cluster.controller.undo_change(False)
    assert await cluster.undo() is None and cluster.workers == sorted(OLD + OLD[:1] * 2)
    assert "nothing to undo" in await cluster.undo()

    await cluster.apply(router="kv")
    cluster.fails = is_new
    assert "The old settings serve on" in await cluster.apply(kv_blocks=7)
    assert "nothing to undo" in await cluster.undo()


@on_loop
async def test_an_undo_asks_for_the_weights_that_were_served(control, monkeypatch):
    cluster = control()
    cluster.roster.sets[0].weights = {"file": "old"}
    monkeypatch.setattr(cluster, "has_current_weights", lambda _: asyncio.sleep(0, False))
    assert await cluster.apply(model=cluster.launch.config.model) is None
    assert cluster.roster.sets[cluster.roster.current_set].weights == {}
    assert (await cluster.controller.undo_change(False)).restarts == 2
    assert cluster.roster.sets[cluster.roster.target].weights == {"file": "old"}


@pytest.mark.parametrize("fails", [False, True])
@on_loop
async def test_a_key_that_is_applied_alone_counts_at_once_and_leaves_the_change_as_it_is(control, fails):
    cluster = control(seats=2, api_key="leaked")
    cluster.fails = lambda entry, config: fails and is_new(entry, config)
    cluster.may_start.clear()
    begun = await cluster.begin(kv_blocks=7, tensor_parallel_size=2, prefill=0, api_key="new", allow_downtime=True)
    assert await cluster.change_key("new") is True and cluster.roster.config.api_key == "new"
    cluster.may_start.set()
    assert await cluster.finish(begun) == (BROKEN if fails else None)
    await cluster.until(lambda: cluster.workers == (OLD if fails else [("decode", "ready", 7)]))
    assert cluster.roster.config.api_key == "new" and len(cluster.roster.versions) == 1


@on_loop
async def test_an_undo_does_not_wait_for_an_old_worker_that_has_lost_its_node(control):
    cluster = control(seats=2, prefill=0, decode=2)
    await cluster.begin(kv_blocks=7)
    await cluster.until(lambda: cluster.workers == [("decode", "ready", 7), ("decode", "ready", None)])
    (old,) = cluster.roster.workers_of(0)
    await cluster.controller.undo_change(True)
    cluster.seats, cluster.dies = 1, lambda entry, _: entry is old
    del cluster.held[old.id]
    await cluster.until(lambda: ("decode", "ready", None) in cluster.workers and old.id not in cluster.ids)


@on_loop
async def test_a_change_goes_back_if_a_pool_would_have_no_worker(control):
    cluster = control(seats=3)
    assert "no place" in await cluster.apply(tensor_parallel_size=2)
    await cluster.until(lambda: cluster.workers == OLD)
    assert cluster.fewest_ready == 1


@pytest.mark.parametrize("interruption", ["none", "the controller is lost", "the command is repeated"])
@on_loop
async def test_a_pool_that_cannot_grow_is_a_failure(control, interruption):
    cluster = control()
    cluster.fails = lambda *_: True
    cluster.may_start.clear()
    begun = await cluster.begin(decode=3)
    await cluster.until(lambda: len(cluster.workers) == 4)
    if "lost" in interruption:
        await cluster.replace_controller()
    elif "repeated" in interruption:
        begun = await cluster.begin(decode=3)
    await asyncio.sleep(0.05)
    cluster.may_start.set()
    assert "It is broken. The pools have 1 prefill + 1 decode" in await cluster.finish(begun)


@on_loop
async def test_a_frontend_that_comes_later_and_cannot_load_the_settings_stops_the_change(control):
    cluster = control()
    cluster.may_start.clear()
    begun = await cluster.begin(kv_blocks=7)
    await cluster.until(lambda: len(cluster.workers) == 3)
    cluster.unloadable.add(cluster.roster.target)
    cluster.may_start.set()
    assert "No such file" in await cluster.finish(begun) and cluster.workers == OLD


@on_loop
async def test_an_old_worker_that_waits_for_a_node_does_not_take_a_new_ones_place(control):
    cluster = control(seats=3, decode=2)
    cluster.seats, cluster.dies = 2, lambda entry, _: entry.id == "w2"
    del cluster.held["w2"]
    await cluster.until(lambda: ("decode", "starting", None) in cluster.workers)
    assert await cluster.apply(kv_blocks=7, decode=1) is None and cluster.fewest_ready == 1


@on_loop
async def test_new_workers_that_keep_dying_end_the_change(control):
    cluster = control(prefill=0, decode=2)
    cluster.dies, cluster.fails = is_new, lambda entry, config: is_new(entry, config) and not entry.is_new
    assert "keeps failing" in await cluster.apply(kv_blocks=7)
    await cluster.until(lambda: cluster.workers == OLD[:1] * 2)


@on_loop
async def test_it_does_not_claim_that_the_old_settings_serve_if_they_cannot_start(control):
    cluster = control(seats=1, prefill=0)
    await cluster.controller.supervise()
    await cluster.until(lambda: cluster.fewest_ready == 1)
    assert "--allow-downtime" in await cluster.apply(kv_blocks=7) and cluster.fewest_ready == 1
    cluster.fails = lambda *_: True
    assert "could not be restored" in await cluster.apply(kv_blocks=7, allow_downtime=True)
    cluster.fails = lambda entry, config: not is_new(entry, config)
    assert await cluster.apply(kv_blocks=8) is None and cluster.workers == [("decode", "ready", 8)]


@on_loop
async def test_a_command_whose_settings_fail_leaves_the_cluster_that_it_adopted_serving(control):
    cluster = control()
    cluster.fails = is_new
    cluster.controller = Controller(prepare(cluster.launch.config.model_copy(update={"kv_blocks": 7, "api_key": "k"})))
    assert "It is broken" in (await cluster.controller.start(True)).warning and cluster.workers == OLD
    assert cluster.roster.config.api_key == "k"


@pytest.mark.parametrize("seed", range(8))
@on_loop
async def test_the_last_change_holds_whatever_it_interrupts_and_a_worker_always_serves(control, seed):
    rng = random.Random(seed)
    cluster = control(seats=rng.choice([4, 5]), prefill=2, decode=2)
    cluster.fails = lambda _, config: config.kv_blocks == 13
    for _ in range(10):
        if (step := rng.random()) < 0.2:
            await cluster.replace_controller()
        elif step < 0.4:
            await cluster.controller.undo_change(False)
        elif step < 0.55:
            await cluster.change_key(str(step))
        else:
            await cluster.begin(**rng.choice([{"kv_blocks": rng.choice([None, 7, 13])}, {"api_key": str(step)}]))
        await asyncio.sleep(rng.choice([0, 0.003, 0.02, 0.06]))
        await cluster.controller.supervise()
    assert await cluster.apply(kv_blocks=7, api_key="last") is None
    await cluster.until(lambda: cluster.workers == [("decode", "ready", 7)] * 2 + [("prefill", "ready", 7)] * 2)
    assert cluster.roster.config.api_key == "last" and len(cluster.roster.versions) == 1
    assert cluster.fewest_ready >= 1 and cluster.held.keys() == cluster.ids


@on_loop
async def test_the_log_warns_of_a_removed_adapter_whose_name_an_alias_covers(control, tmp_path, caplog):
    folder = str(quick_adapter(tmp_path / "a"))
    cluster = control(lora_modules=dict.fromkeys(["sql-1", "sql-2", "other"], folder), model_aliases="sql-*")
    assert await cluster.apply(lora_modules={"sql-2": folder}) is None
    [warning] = [it for it in caplog.messages if "base model" in it]
    assert warning.startswith("Requests that name 'sql-1' will get the base model")
