"""Whether a draft model's token ids mean what the model's do."""

from pathlib import Path

from kvrelay.core.errors import StartupError, naming_draft
from kvrelay.core.tokenization.files import class_in_code, has_vocabulary
from kvrelay.core.tokenizer import Tokenizer


def check_same_tokens(model: Path, draft: Path, name: str, *, trust_remote_code: bool, is_dummy: bool) -> None:
    """Takes the two tokenizers' folders, and the draft model's name.

    Either may have added tokens that the other lacks, as a family's later models do. A config's `vocab_size` is not
    compared, since sizes of one family pad it differently.
    """
    if not (has_vocabulary(draft) or class_in_code(draft)):
        if is_dummy:
            return
        raise StartupError(
            f"--speculative-model {name} has no tokenizer, so it cannot be compared with the model's. "
            "Put the one that it was trained with in its folder."
        )
    if (published := _tokenizer_json(model)) and published == _tokenizer_json(draft):
        return
    with naming_draft():
        theirs = Tokenizer(draft, trust_remote_code)
    if difference := _first_difference(Tokenizer(model, trust_remote_code), theirs):
        raise StartupError(
            f"--speculative-model {name} has another tokenizer than the model: {difference}. "
            "Use a smaller model of the same family, or --speculative-method ngram."
        )


def _tokenizer_json(folder: Path) -> bytes:
    return file.read_bytes() if (file := folder / "tokenizer.json").is_file() else b""


def _first_difference(model: Tokenizer, draft: Tokenizer) -> str | None:
    ours, theirs = ({token_id: text for text, token_id in it.wrapped.get_vocab().items()} for it in (model, draft))
    further = (model.vocabulary.added.keys() - theirs.keys()) | (draft.vocabulary.added.keys() - ours.keys())
    differing = {token_id for token_id, _ in ours.items() ^ theirs.items()} - further
    if not differing:
        return None
    first = min(differing)
    own, other = (repr(it[first]) if first in it else "missing" for it in (theirs, ours))
    return f"its token {first} is {own}, and the model's is {other}"
