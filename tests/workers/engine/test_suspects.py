"""A worker's part in finding the request that kills workers."""

from itertools import pairwise

from kvrelay.core.protocol import wire
from tests.support.rig import Rig
from tests.support.toy_model import toy_output


def submit_suspect(rig, name, prompt, max_tokens, alone):
    request = wire.Request(name, prompt, wire.SamplingParams(max_tokens), isolated_tokens=alone)
    rig.nodes["decode"].engine.receive(b"frontend", wire.Submit(request))


def history_of(rig, node):
    """Runs it to the end. Returns its steps as strings of names, and its notices as capitals, with their times."""
    history, forward, reply = [], node.forward, node.reply

    def note_step(step):
        history.append(("".join(sorted(chunk.request.id for chunk in step)), rig.now))
        forward(step)

    def note_notice(receiver, message):
        if isinstance(message, wire.Isolated):
            history.append((message.key[0].upper(), rig.now))
        return reply(receiver, message)

    node.forward, node.reply = note_step, note_notice
    while not node.engine.is_idle:
        rig.run()
        rig.now = node.turn.publisher.due_at
    rig.assert_idle()
    return history


def test_suspects_run_alone_and_in_turn_after_their_notices_have_had_time_to_leave():
    rig = Rig(overlap=False)
    node = rig.add("decode")
    rig.submit("s", [5], 3)
    submit_suspect(rig, "a", [1], 4, alone=2)
    submit_suspect(rig, "b", [2], 3, alone=2)
    history = history_of(rig, node)
    assert [names for names, _ in history] == ["A", "a", "a", "as", "B", "b", "b", "abs", "s"]
    pauses = [later > earlier for (_, earlier), (_, later) in pairwise(history)]
    assert pauses == [True, False, True, False, True, False, True, False]
    assert rig.tokens == {"s": toy_output([5], 3), "a": toy_output([1], 4), "b": toy_output([2], 3)}


def test_a_suspect_gets_its_turn_on_a_worker_that_older_streams_fill():
    rig = Rig()
    node = rig.add("decode", blocks=8, seqs=2)
    for name in "st":
        rig.submit(name, [ord(name)] * 13, 3)
    node.step()
    submit_suspect(rig, "a", [1] * 25, 4, alone=2)
    history_of(rig, node)
    assert rig.tokens == {name: toy_output([ord(name)] * 13, 3) for name in "st"} | {"a": toy_output([1] * 25, 4)}


def test_cancelled_suspects_hold_up_nobody():
    rig = Rig()
    node = rig.add("decode")
    for name in "ab":
        submit_suspect(rig, name, [1], 4, alone=2)
    node.step()
    rig.submit("s", [5], 1)
    for name in "ab":
        rig.cancel(name)
    assert [names for names, _ in history_of(rig, node)] == ["A", "s"]
