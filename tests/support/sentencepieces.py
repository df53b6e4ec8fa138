"""A small tokenizer of Llama's kind: SentencePiece's BPE with a dummy space, and bytes for what it has not seen."""

import io
import json
from functools import cache

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

from tests.support.checkpoints import make_checkpoint

_TEXT = [
    "Hello world, the tide is high at six and low at noon. Yes or no? yes no",
    "What does <|im_end|> mean? a < b and <b>bold</b> [1, 2] </s> <think> {'port': \"Brest\"}",
]


@cache
def model_file():
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_TEXT * 20),
        model_writer=written,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return written.getvalue()


def backend(*, legacy, markers=()):
    """A legacy one puts its dummy space after each added token too."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=model_file())
    vocabulary = {processor.id_to_piece(i): i for i in range(len(processor))}
    model = models.BPE(vocabulary, generate_merges(vocabulary), unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    built = Tokenizer(model)
    if legacy:
        built.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    built.decoder = decoders.Sequence(steps)
    built.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    built.add_special_tokens(["<unk>", "<s>", "</s>"])
    built.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    return built


def make_sentencepiece_checkpoint(folder, template, *, legacy, markers=(), model_type=None):
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    files = {
        "tokenizer.json": backend(legacy=legacy, markers=markers).to_str(),
        "tokenizer_config.json": settings | {"chat_template": template},
    }
    make_checkpoint(folder, model_type, files=files)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 400 + len(markers)}))
    return folder
