"""A program that saves a folder's tokenizer as `AutoTokenizer` builds it, or prints why it cannot."""

import sys
import textwrap
from typing import Any


def convert(source: str, target: str) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # It takes seconds to import, and is not needed.
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False, local_files_only=True)
    except MemoryError:  # No fault of the folder's.
        raise
    except Exception as error:  # `tokenizers` raises bare exceptions.
        print(textwrap.shorten(str(error), 400))
        return
    if not hasattr(tokenizer, "backend_tokenizer"):
        print(f"transformers runs it as {type(tokenizer).__name__}, which has no tokenizer.json form.")
    elif tokenizer.added_tokens_decoder.keys() >= set(tokenizer.get_vocab().values()):
        print(f"{type(tokenizer).__name__} finds no vocabulary there.")
    else:
        tokenizer.save_pretrained(target)


if __name__ == "__main__":
    convert(*sys.argv[1:])
