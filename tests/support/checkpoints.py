"""Checkpoints with no weights: a byte tokenizer, some special tokens, a template and a model_type."""

import json

import pytest
import tokenizers

from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.api.openai.chat import ChatBody
from kvrelay.frontend.families.selection import select_family
from kvrelay.frontend.preprocessing.preprocessor import Preprocessor
from tests.support.paths import SHARED_DATA

SHARED_TEMPLATES = SHARED_DATA / "templates"
needs_templates = pytest.mark.skipif(not SHARED_TEMPLATES.is_dir(), reason="the public templates are absent")

HI = [{"role": "user", "content": "Hi"}]
TIDE = {
    "type": "function",
    "function": {
        "name": "get_tide",
        "description": "High water.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["port", "days"],
            "additionalProperties": False,
        },
    },
}
K3_TOKENS = ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"]
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", "<|return|>"]
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
QWEN = TURNS + "{{ tools | tojson }}<tool_call></tool_call>{% if enable_thinking is false %}<think></think>{% endif %}"
CALL = '<tool_call>\n{"name": "get_tide", "arguments": {"port": "Brest", "days": 2}}\n</tool_call>'


def make_checkpoint(folder, model_type=None, template=None, specials=(), files=None):
    write_checkpoint(folder, {"vocab_size": 256, "model_type": model_type, "max_position_embeddings": 50_000})
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<s>", "</s>", *specials])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    for name, content in ({"tokenizer_config.json": settings} | (files or {})).items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


class Preprocessed:
    """A frontend's choices for a checkpoint, and what it makes of chat requests, with no cluster."""

    def __init__(self, folder, registry=None, **flags):
        config, checkpoint = ServeConfig(model=str(folder), **flags), Checkpoint.from_folder(folder)
        self.tokenizer = Tokenizer(folder, config.trust_remote_code)
        self.family = select_family(config, checkpoint, self.tokenizer, registry)
        self._preprocessor = Preprocessor(config, checkpoint, self.tokenizer, self.family)

    def preprocess(self, wants_marks=False, **body):
        """The request after every hook has run, and its first child request."""
        request = ChatBody.parse(json.dumps({"messages": HI} | body).encode()).to_request()
        limits = Limits(50_000, self.tokenizer.size, wants_resume_marks=wants_marks)
        return request.prompts[0], self._preprocessor.preprocess(request, limits)[0]

    def prompt(self, **body):
        return b"".join(map(self.tokenizer.vocabulary.bytes_of, self.preprocess(**body)[1].prompt)).decode()

    def kwargs(self, **body):
        return self.preprocess(**body)[0].template_kwargs
