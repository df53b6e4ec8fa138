import torch

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.step import Chunk, EncodedImage
from kvrelay.workers.execution.extra_inputs import ExtraInputs, ImageFormat, ImageInput
from kvrelay.workers.tensors.batch import lay_out

CPU = torch.device("cpu")
IMAGE = wire.Image(b"", 1, 7, (2, 3))
EMBEDDINGS = torch.arange(6.0)[:, None]


def chunk(start, end, prompt=(1, *[9] * 6, 2, 3), images=(IMAGE,), **fields):
    request = wire.Request("", list(prompt), wire.SamplingParams(9), images=images)
    encoded = tuple(EncodedImage(it, EMBEDDINGS) for it in images if it.start < end and start < it.end)
    return Chunk(request, 0, start, end, (), (), True, images=encoded, **fields)


def batch_of(inputs, *step, graph=None):
    batch = lay_out([(it.start, it.end + it.lookahead, [0]) for it in step], 64, CPU, graph)
    inputs.load(inputs.pack(step, len(batch.token_ids)), step)
    inputs.add_to(batch)
    return batch


def make(**form):
    return ExtraInputs(32, CPU, True, ImageInput(ImageFormat(9, 1, **form), torch.float32))


def test_an_images_tokens_take_positions_in_a_plane_wherever_its_chunks_end():
    def positions(start, end):
        batch = batch_of(make(has_planar_positions=True), chunk(start, end))
        return (batch.positions + batch.rope_shifts).expand(3, -1)

    wanted = [[0, 1, 1, 1, 1, 1, 1, 4, 5], [0, 1, 1, 1, 2, 2, 2, 4, 5], [0, 1, 2, 3, 1, 2, 3, 4, 5]]
    for cut in range(1, 9):
        assert torch.cat([positions(0, cut), positions(cut, 9)], 1).tolist() == wanted


def test_embeddings_skip_the_separators_between_tiles():
    prompt, images = (1, 9, 9, 5, 9, 9, 5, 9, 9, 2), (wire.Image(b"", 1, 9),)
    rows, embeddings = batch_of(make(), chunk(9, 10, prompt, images), chunk(2, 8, prompt, images)).images
    assert (rows.tolist(), embeddings.flatten().tolist()) == ([1, 3, 4, 6], [1, 2, 3, 4])


def test_an_images_tokens_see_its_last_one():
    assert batch_of(make(is_bidirectional=True), chunk(3, 9)).last_seen.tolist() == [6, 6, 6, 6, 7, 8]


def test_a_stream_that_rejected_drafts_move_back_sees_no_further_than_itself():
    inputs, step = make(is_bidirectional=True), (chunk(20, 21, slack=3), chunk(6, 8))
    batch = lay_out([(18, 19, [0]), (6, 8, [0])], 64, CPU)
    inputs.load(inputs.pack(step, 3), step)
    inputs.add_to(batch)
    assert batch.last_seen.tolist() == [18, 6, 7]


def test_a_graph_sees_nothing_of_the_step_before():
    inputs = make(has_planar_positions=True)
    first = batch_of(inputs, chunk(9, 10, adapter_slot=1, lookahead=1), chunk(9, 10, images=()), graph=(4, 3))
    assert (first.adapter_slots.tolist(), first.rope_shifts.tolist()) == ([1, 1, -1, -1], [-3, -3, 0, 0])
    eager = batch_of(inputs, chunk(0, 1, images=()))
    assert (eager.adapter_slots, eager.rope_shifts, eager.images) == (None, None, None)
    assert (first.adapter_slots.tolist(), first.rope_shifts.tolist()) == ([-1] * 4, [0] * 4)  # A graph keeps these.
