"""A checkpoint like Kimi's: a nested config, and a tokenizer that is Python code around tiktoken."""

import base64
import json

CODE = r"""
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils import PreTrainedTokenizer

from .signatures import describe

SIGNS = bytes_to_unicode()
BYTES = {sign: byte for byte, sign in SIGNS.items()}


class RankTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, added_tokens_decoder, **settings):
        ranks = load_tiktoken_bpe(vocab_file)
        marks = {str(added_tokens_decoder.get(i, f"<|reserved_{i}|>")): i for i in range(len(ranks), len(ranks) + 16)}
        self.bpe = tiktoken.Encoding("ranks", pat_str=r" ?\p{L}+|\s+|[^\s\p{L}]+", mergeable_ranks=ranks, special_tokens=marks)
        self.words = ["".join(map(SIGNS.get, self.bpe.decode_single_token_bytes(i))) for i in range(self.bpe.n_vocab)]
        self.ids = {word: i for i, word in enumerate(self.words)}
        super().__init__(added_tokens_decoder=added_tokens_decoder, **settings)

    @property
    def vocab_size(self):
        return len(self.words)

    def get_vocab(self):
        return self.ids

    def encode(self, text, allow_special_tokens=True):
        return self.bpe.encode(text, allowed_special="all") if allow_special_tokens else self.bpe.encode_ordinary(text)

    def _tokenize(self, text):
        return [self.words[i] for i in self.encode(text)]

    def _convert_token_to_id(self, word):
        return self.ids.get(word)

    def _convert_id_to_token(self, i):
        return self.words[i]

    def convert_tokens_to_string(self, words):
        return bytes(BYTES[sign] for sign in "".join(words)).decode(errors="replace")

    def apply_chat_template(self, messages, tools=None, **options):
        return super().apply_chat_template(messages, tools=tools, tools_ts_str=describe(tools or []), **options)
"""  # noqa: E501
SIGNATURES = """
import json


def describe(tools):
    functions = (dict(tool["function"]) for tool in tools)
    return "".join(f"type {it.pop('name')}; // {it.pop('description', '')} {json.dumps(it)}" for it in functions)
"""
TEMPLATE = (
    "{% if tools %}<|im_system|>{{ tools_ts_str or tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_user|>{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_user|>assistant<|im_middle|><think>{% endif %}"
)
RANKS = [
    *(bytes([byte]) for byte in range(256)),
    b"ti",
    b"de",
    b"tide",
    b" tide",
    b"<|",
    b"|>",
    b"  ",
    "潮".encode()[:2],
]
SPECIAL = ["[BOS]", "[EOS]", "[PAD]", "<|im_end|>", "<|im_user|>", "<|im_system|>", "<|im_middle|>"]
IDS = {text: i for i, text in enumerate([*SPECIAL, "<think>", "</think>", "<|tool_call_begin|>"], len(RANKS))}


def make_tiktoken_checkpoint(folder):
    settings = {
        "tokenizer_class": "RankTokenizer",
        "auto_map": {"AutoTokenizer": ["rank_tokenizer.RankTokenizer", None]},
        "added_tokens_decoder": {i: {"content": text, "special": text in SPECIAL} for text, i in IDS.items()},
        "additional_special_tokens": SPECIAL[3:],
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
    }
    language = {
        "model_type": "kimi_k2",
        "vocab_size": 320,
        "max_position_embeddings": 4096,
        "eos_token_id": IDS["<|im_end|>"],
        "kv_lora_rank": 512,
        "quantization_config": {"quant_method": "compressed-tensors"},
    }
    files = {
        "config.json": json.dumps({"model_type": "kimi_k25", "text_config": language}),
        "tokenizer_config.json": json.dumps(settings),
        "tiktoken.model": "".join(f"{base64.b64encode(data).decode()} {rank}\n" for rank, data in enumerate(RANKS)),
        "rank_tokenizer.py": CODE,
        "signatures.py": SIGNATURES,
        "chat_template.jinja": TEMPLATE,
    }
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content)
    return folder
