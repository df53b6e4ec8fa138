"""Steps that are padded to a graph's shape. The stand-in for a graph repeats the calls that it saw at capture."""

from contextlib import nullcontext
from dataclasses import fields

import pytest
import torch

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.workers.execution import cuda_graphs
from kvrelay.workers.execution.inputs import Capacity, Shape, StepInputs
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.parallel.messages import Forward
from kvrelay.workers.startup import warmup
from kvrelay.workers.tensors.batch import lay_out
from kvrelay.workers.tensors.kv_cache import allocate_pool
from tests.support.rig import Rig
from tests.workers.models.tiny_families import FAMILIES, save_family

CPU = torch.device("cpu")
CAPACITY = Capacity(sequences=4, tokens=24, model_len=48)


@pytest.fixture
def new_runner(tmp_path):
    checkpoint = Checkpoint.from_folder(write_checkpoint(tmp_path, TINY_LLAMA))
    model = ModelLoader(checkpoint, dummy=True).load(CPU, torch.float32, Kernels())
    return lambda: Runner(model, allocate_pool(model.layer_states, 64, 4, torch.float32, CPU), CAPACITY)


@pytest.fixture
def replays(monkeypatch):
    replayed = []

    class Graph:
        def __init__(self, work):
            self.replay = lambda: replayed.append(work) or work()

    monkeypatch.setattr(cuda_graphs.StepGraphs, "_capture", lambda _, work: Graph(work))
    for name in ("graph_pool_handle", "Stream"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    return replayed


@pytest.mark.parametrize(
    ("parts", "graph"),
    [
        ([(8, 9), (0, 1), (3, 20)], None),
        ([(8, 9), (0, 1), (19, 20)], Shape(4, 4, 4, 4)),
        ([(8, 9), (0, 1), (3, 20)], Shape(24, 4, 4, 0)),
    ],
)
def test_a_packed_step_is_the_plain_batch_on_every_rank(new_runner, parts, graph):
    runner = new_runner()
    sequences = warmup.made_up_sequences([9, 1, 20], runner)
    step = [sequence.chunk(*part, True) for sequence, part in zip(sequences, parts, strict=True)]
    packed, follower = StepInputs(CAPACITY, runner.pool).pack(step, graph), StepInputs(CAPACITY, runner.pool)
    follower.load(Forward.of(packed).unpack())
    batch = follower.batch(packed.shape, packed.spans)
    plain = lay_out([(chunk.start, chunk.end, chunk.tables[0]) for chunk in step], 4, CPU, graph and graph[:2])
    for name in ("positions", "slots", "seq_lens", "row_starts"):
        assert torch.equal(getattr(batch, name), getattr(plain, name)), name
    assert batch.num_decodes == plain.num_decodes and torch.equal(batch.logit_rows[:3], plain.logit_rows[:3])
    ids = [token for chunk in step for token in chunk.tokens]
    assert batch.token_ids.tolist()[: len(ids)] == ids
    for chunk, start in zip(step, batch.block_starts.tolist(), strict=False):
        assert tuple(batch.block_ids[start : start + len(chunk.tables[0])].tolist()) == chunk.tables[0]
    tensors = [value for field in fields(batch) if torch.is_tensor(value := getattr(batch, field.name))]
    assert all(tensor.data_ptr() % 16 == 0 for tensor in tensors)


def test_only_a_new_block_travels_to_the_tables(new_runner):
    runner = new_runner()
    inputs, [sequence] = StepInputs(CAPACITY, runner.pool), warmup.made_up_sequences([20], runner)
    sizes = [inputs.pack([sequence.chunk(at, at + 1, True)]).table_updates.shape[1] for at in (18, 19)]
    sequence.blocks.tables = ((*sequence.blocks.tables[0], 0),)
    assert [*sizes, inputs.pack([sequence.chunk(20, 21, True)]).table_updates.tolist()] == [5, 0, [[5], [0]]]


def test_graphs_give_the_eager_tokens_and_their_padding_writes_nothing(new_runner, replays):
    runs = []
    for graphed in (False, True):
        rig, runner = Rig(), new_runner()
        if graphed:
            runner.capture_graphs()
            assert not runner.pool.blocks.any()
        node = rig.add("decode", runner, step_tokens=24, seqs=4)
        settings = [{}, {"temperature": 1.0, "top_p": 0.8}, {"presence_penalty": 9.0}, {"logprobs": 1}, {}]
        for index, params in enumerate(settings):
            rig.submit(str(index), range(index, 3 + 9 * index), 3 + index, **params)
        rig.run()
        runs.append((rig.tokens, runner.pool.views))
    assert runs[0][0] == runs[1][0]
    torch.testing.assert_close(runs[0][1], runs[1][1])
    shapes = [work.args[-1] for work in replays if isinstance(work.args[-1], Shape)]
    assert len(shapes) == len(node.steps) < len(replays) and {bool(it.decodes) for it in shapes} == {True, False}


@pytest.mark.parametrize("name", FAMILIES)
def test_padding_changes_no_token_of_any_family(name, tmp_path, replays):
    save_family(tmp_path, name)
    model, runs = ModelLoader(Checkpoint.from_folder(tmp_path)).load(CPU, torch.float32, Kernels()), []
    for graphed in (False, True):
        rig, runner = Rig(), Runner(model, allocate_pool(model.layer_states, 128, 4, torch.float32, CPU), CAPACITY)
        if graphed:
            runner.capture_graphs()
            assert not runner.pool.blocks.any()
        rig.add("decode", runner, step_tokens=24, seqs=4)
        for index in range(3):
            rig.submit(str(index), range(index, 3 + 14 * index), 3 + index)
        rig.run()
        runs.append(rig.tokens)
    assert runs[0] == runs[1] and replays
