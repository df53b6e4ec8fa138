"""Finds a model's files: in a folder, in the local cache, or on the model hub."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from kvrelay.core.checkpoints.checkpoint import (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    WEIGHTS_FILE,
    WEIGHTS_INDEX,
    Checkpoint,
)
from kvrelay.core.errors import StartupError, UnsupportedModelError

_TOKENIZER_FILES = [
    "config.json",  # It can decide the tokenizer's class.
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "additional_chat_templates/*.jinja",
]
_VOCABULARY_FILES = ["*.model", "vocab.*", "merges.txt", "tekken.json"]  # Read where there is no tokenizer.json.
_CODE_FILES = ["*.py", "*.tiktoken", *_VOCABULARY_FILES]  # With what tokenizers in Python read.
_DATA_SUFFIXES = {".json", ".jinja", ".yaml", ".yml", ".vocab", ".bpe", ".spm"}
_SMALL_BYTES = 2**26


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def fetch_checkpoint(
    name: str, revision: str | None = None, *, with_code: bool = False, needs_config: bool = True
) -> Checkpoint:
    """Fetches all but the weights, so that a model can be refused before they are downloaded."""
    if folder := _local_folder(name):
        if revision:
            raise StartupError(f"--revision applies to a hub name, and {name} is a folder.")
        return Checkpoint.from_folder(folder, name, needs_config=needs_config)
    path = _download_small(name, revision, GENERATION_CONFIG, WEIGHTS_INDEX, ADAPTER_CONFIG, with_code=with_code)
    checkpoint = Checkpoint.from_folder(path, name, revision=path.name, needs_config=needs_config)
    if (index := checkpoint.weights_index()) and not (path / index).is_file():
        _download(name, checkpoint.revision, [index])
    return checkpoint


def fetch_weights(checkpoint: Checkpoint) -> None:
    def missing() -> list[str]:
        return [file for file in checkpoint.weight_files() if not (checkpoint.path / file).is_file()]

    if checkpoint.revision and checkpoint.weights_index() and not checkpoint.named_weights:
        is_first_time = not any(checkpoint.path.glob("*.safetensors"))
        # A whole file would win over the index. The index is asked for too, as the client warns if nothing matches.
        _download(checkpoint.name, checkpoint.revision, [WEIGHTS_FILE, WEIGHTS_INDEX], progress=is_first_time)
    if checkpoint.revision and missing():
        _download(checkpoint.name, checkpoint.revision, missing(), progress=True)
    if missing():
        raise UnsupportedModelError(
            checkpoint.name, f"{missing()[0]} is missing, and weights are read from safetensors files only"
        )


def fetch_tokenizer(name: str, revision: str | None = None, *, with_code: bool = False) -> Path:
    return _local_folder(name) or _download_small(name, revision, with_code=with_code)


def small_files(folder: Path, *, with_code: bool, is_from_hub: bool) -> set[str]:
    """The files that a tokenizer or the checkpoint's code may read. For a hub model, only those every node fetches."""
    patterns = _TOKENIZER_FILES + (_CODE_FILES if with_code else [])
    if not (folder / "tokenizer.json").is_file():
        patterns += _VOCABULARY_FILES
    files = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    if with_code and not is_from_hub:  # The checkpoint's own code may have files of other names.
        others = (it for it in folder.glob("[!.]*") if it.is_file() and it.suffix in _DATA_SUFFIXES)
        files |= {file for file in others if file.stat().st_size <= _SMALL_BYTES and file.name != ADAPTER_CONFIG}
    return {str(file.relative_to(folder)) for file in files}


def model_files(checkpoint: Checkpoint) -> set[str]:
    """The generation config and the weights' index. For a hub model, it does not depend on what is downloaded."""
    index = WEIGHTS_INDEX if checkpoint.revision and not checkpoint.named_weights else checkpoint.weights_index()
    return {name for name in (GENERATION_CONFIG, index) if name and (checkpoint.path / name).is_file()}


def commit_of(name: str, folder: Path) -> str | None:
    """The hub's commit that `name` was fetched at. None if `name` is itself a folder."""
    return folder.name if folder.parent.parent.name == "models--" + name.replace("/", "--") else None


def _local_folder(name: str) -> Path | None:
    try:
        path = Path(name).expanduser()
        return path.resolve() if path.is_dir() else None
    except (OSError, RuntimeError):  # Too long a name, or an unknown user's home.
        return None


def _download_small(name: str, revision: str | None, *more: str, with_code: bool) -> Path:
    files = [*_TOKENIZER_FILES, *(_CODE_FILES if with_code else []), *more]
    path = _download(name, revision, files)
    return path if (path / "tokenizer.json").is_file() else _download(name, path.name, files + _VOCABULARY_FILES)


def _download(name: str, revision: str | None, files: list[str], *, progress: bool = False) -> Path:
    try:
        bars = None if progress else _NoBar
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=bars))
    except errors.HFValidationError:
        problem = "it is neither a folder nor a valid hub name"
    except errors.GatedRepoError:
        problem = "it is gated. Accept its licence on the hub, then set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem = "there is no such folder, and no such model on the hub. If it is private, set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"it has no revision {revision!r}"
    except errors.LocalEntryNotFoundError:
        problem = "it is not a folder, it is not in the local cache, and the hub does not serve it or is out of reach"
    except Exception as error:  # The HTTP client's and the disk's errors share no base class.
        problem = f"the download failed: {str(error).strip().splitlines()[0] if str(error) else repr(error)}"
    raise StartupError(f"Cannot get the model {name!r}: {problem}.")
