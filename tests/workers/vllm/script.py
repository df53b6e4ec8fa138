"""What the recorder asks of vLLM: the requests of each scene, and the starts that fail."""

from kvrelay.workers.vllm import messages
from tests.workers.vllm.recording import PREFILL, RANK_0, RANK_1

KV_BLOCKS = 12  # vLLM keeps one for itself.
MAX_MODEL_LEN = 320
GRAMMAR = '%llguidance {"no_forcing": true}\nstart: / [0-9]{3} ships\\./'
_TEXT = (
    "The lighthouse keeper counted the ships that passed the northern cape each night, and wrote their names in a "
    "ledger that nobody read. In winter the supply boat came once a month, bringing flour, lamp oil and letters from "
    "his sister, who taught mathematics in the capital and did not understand why he stayed. "
) * 6

KILLED_START = "killed-while-loading"  # The recorder kills the process that has begun to read the weights.
# By name: the settings, and what becomes of the bytes of the checkpoint's files.
FAILED_STARTS = {
    "unknown-argument": ({"vllm_args": "--enforce-eagre"}, {}),
    "bad-value": ({"vllm_args": "--max-logprobs=-7"}, {}),
    "too-long": ({"max_model_len": 100_000}, {}),
    "too-little-memory": ({"kv_blocks": None, "vllm_args": "--enforce-eager --kv-cache-memory-bytes 3000000"}, {}),
    "corrupt-weights": ({}, {"model.safetensors": lambda _: b"These are no weights."}),
    "truncated-weights": ({}, {"model.safetensors": lambda data: data[: 2**20]}),
    KILLED_START: ({}, {}),
    "unknown-architecture": ({}, {"config.json": lambda data: data.replace(b"Llama", b"Tide")}),
    "unknown-model-type": (
        {},
        {"config.json": lambda data: data.replace(b"Llama", b"Tide").replace(b"llama", b"tide")},
    ),
}


def play(frontend, tokenizer):
    """Every scene begins with idle workers, whose caches are as the earlier scenes have left them."""
    ids = tokenizer.encode(_TEXT, add_special_tokens=False)

    def prompt(start, length=70):
        return ids[start : start + length]

    def loads(message):
        return isinstance(message, messages.Add) and message.ticket

    with frontend.scene("both ranks"):
        frontend.submit("first", RANK_0, prompt(0))
        frontend.submit("second", RANK_1, prompt(1))
    with frontend.scene("repeat"):
        frontend.submit("repeat", RANK_0, prompt(0))
    with frontend.scene("salt"):
        frontend.submit("salted", RANK_0, prompt(0), salt="tenant é")
    with frontend.scene("hand-off"):
        frontend.submit("handed", RANK_1, prompt(2), via=PREFILL)
    with frontend.scene("hand-off to the other rank"):
        frontend.submit("handed again", RANK_0, prompt(2), via=PREFILL)
    with frontend.scene("scores"):
        frontend.submit("scored", RANK_0, prompt(3, 6), via=PREFILL, logprobs=2, score_prompt=True, max_tokens=3)
        frontend.submit("top four", RANK_0, prompt(4, 6), logprobs=4, max_tokens=3)
    with frontend.scene("grammar"):
        frontend.submit("grammar", RANK_0, prompt(0, 5), grammar=GRAMMAR, max_tokens=20)
    with frontend.scene("continuation"):
        earlier = frontend.tokens["first"]
        frontend.submit("continued", RANK_1, prompt(0), output=earlier[:2])
        frontend.submit("stopped", RANK_0, prompt(0), stop_token_ids=frozenset([earlier[2]]))
        output = frontend.tokens["grammar"][:2]
        frontend.submit("continued grammar", RANK_0, prompt(0, 5), output=output, grammar=GRAMMAR, max_tokens=20)
    with frontend.scene("refusal"):
        frontend.submit("refused", RANK_1, prompt(5, 6), presence_penalty=3.0)
    with frontend.scene("eviction"):
        frontend.submit("long", RANK_0, prompt(6, 270), max_tokens=2)
    with frontend.scene("preemption"):  # Each soon needs six blocks.
        frontend.submit("older", RANK_1, prompt(7, 157), max_tokens=8)
        frontend.submit("younger", RANK_1, prompt(8, 157), max_tokens=8)
    with frontend.scene("cancel in prefill"), frontend.held_at(lambda it: isinstance(it, messages.Add)) as reached:
        frontend.submit("in prefill", RANK_0, prompt(9, 20))
        reached()
        frontend.cancel("in prefill")
    with frontend.scene("cancel in decode"), frontend.held_at(lambda it: getattr(it, "decodes", 0)) as reached:
        frontend.submit("in decode", RANK_0, prompt(10, 6), max_tokens=100)
        reached()
        frontend.cancel("in decode")
    with frontend.scene("cancel at the peer"), frontend.held_at(lambda it: getattr(it, "exports", 0)) as reached:
        frontend.submit("at the peer", RANK_0, prompt(11, 40), via=PREFILL)
        reached()
        frontend.cancel("at the peer")
    with frontend.scene("cancel in load"), frontend.held_at(loads) as reached:
        frontend.submit("in load", RANK_0, prompt(12, 40), via=PREFILL)
        reached()
        frontend.cancel("in load")
    with frontend.scene("lost step"):
        frontend.lose_next(lambda it: getattr(it, "decodes", 0))
        frontend.submit("interrupted", RANK_0, prompt(6))
    with frontend.scene("failed load"), frontend.held_at(loads) as reached:
        frontend.submit("orphan", RANK_1, prompt(13, 40), via=PREFILL)
        reached()
        frontend.kill_prefill_engine()
