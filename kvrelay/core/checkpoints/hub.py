"""Finds a model's files: in a folder, in the local cache, or on the model hub."""

from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from kvrelay.core.checkpoints import other_formats
from kvrelay.core.checkpoints.checkpoint import (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    QUANT_CONFIG,
    WEIGHTS_FILE,
    WEIGHTS_INDEX,
    Checkpoint,
)
from kvrelay.core.checkpoints.other_formats import MISTRAL_CONFIG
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
    "preprocessor_config.json",  # It decides how many tokens a picture takes.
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
    name: str,
    revision: str | None = None,
    *,
    with_code: bool = False,
    needs_config: bool = True,
    takes_other_formats: bool = False,
) -> Checkpoint:
    """Fetches all but the weights, so that a model can be refused before they are downloaded."""
    read = partial(Checkpoint.from_folder, needs_config=needs_config, takes_other_formats=takes_other_formats)
    if folder := _local_folder(name):
        if revision:
            raise StartupError(f"--revision applies to a hub name, and {name} is a folder.")
        return read(folder, name)
    more = (GENERATION_CONFIG, QUANT_CONFIG, WEIGHTS_INDEX, ADAPTER_CONFIG, MISTRAL_CONFIG)
    path = _download_small(name, revision, *more, with_code=with_code)
    if takes_other_formats:
        _download(name, path.name, other_formats.SETTINGS_PATTERNS, ignored=["*/*"])
    checkpoint = read(path, name, path.name)
    if (index := checkpoint.weights_index()) and not (path / index).is_file():
        _download(name, checkpoint.revision, [index])
    return checkpoint


def fetch_weights(checkpoint: Checkpoint) -> None:
    def missing() -> list[str]:
        return [file for file in checkpoint.weight_files() if not (checkpoint.path / file).is_file()]

    if checkpoint.revision and checkpoint.takes_other_formats:
        _fetch_other_formats(checkpoint)
    elif checkpoint.revision and checkpoint.weights_index() and not checkpoint.named_weights:
        is_first_time = not any(checkpoint.path.glob("*.safetensors"))
        # A whole file would win over the index. The index is asked for too, as the client warns if nothing matches.
        _download(checkpoint.name, checkpoint.revision, [WEIGHTS_FILE, WEIGHTS_INDEX], progress=is_first_time)
    if checkpoint.revision and missing():
        _download(checkpoint.name, checkpoint.revision, missing(), progress=True)
    if missing():
        may_be_other_format = checkpoint.lacks_standard_weights and not checkpoint.takes_other_formats
        detail = ", and weights are read from safetensors files only" if may_be_other_format else ""
        raise UnsupportedModelError(checkpoint.name, f"{missing()[0]} is missing{detail}", may_be_other_format)


def _fetch_other_formats(checkpoint: Checkpoint) -> None:
    """Each format is asked for in turn. What the cache has of one may be a download that was cut short."""

    def download(*patterns: str, ignored: list[str] | None = None, progress: bool = True) -> None:
        # A config is asked for too, as the client warns if nothing matches.
        files = [*patterns, "config.json", MISTRAL_CONFIG]
        _download(checkpoint.name, checkpoint.revision, files, ignored=ignored, progress=progress)

    download(*(f"{part}/*" for part in other_formats.part_patterns(checkpoint.config)), progress=False)
    if checkpoint.lacks_standard_weights:
        download(WEIGHTS_FILE)
    for pattern in other_formats.WEIGHT_PATTERNS if checkpoint.lacks_standard_weights else ():
        download(pattern, ignored=other_formats.NOT_WEIGHTS)
        if other_formats.matching_weights(checkpoint.path, pattern):
            return


def fetch_tokenizer(name: str, revision: str | None = None, *, with_code: bool = False) -> Path:
    return _local_folder(name) or _download_small(name, revision, with_code=with_code)


def fetch_adapter(name: str, revision: str | None = None) -> Path:
    """A PEFT adapter's folder on this machine."""
    return _local_folder(name) or _download(name, revision, [ADAPTER_CONFIG, "adapter_model.safetensors"])


def small_files(folder: Path, *, with_code: bool, is_from_hub: bool) -> set[str]:
    """The files that a tokenizer or the checkpoint's code may read. For a hub model, only those every node fetches."""
    patterns = _TOKENIZER_FILES + (_CODE_FILES if with_code else [])
    if not (folder / "tokenizer.json").is_file():
        patterns += _VOCABULARY_FILES
    if with_code and is_from_hub:  # A folder's subfolders are linked instead.
        patterns.append("*/**/*.py")
    files = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    if with_code and not is_from_hub:  # The checkpoint's own code may have files of other names.
        others = (it for it in folder.glob("[!.]*") if it.is_file() and it.suffix in _DATA_SUFFIXES)
        files |= {file for file in others if file.stat().st_size <= _SMALL_BYTES and file.name != ADAPTER_CONFIG}
    return {str(file.relative_to(folder)) for file in files}


def model_files(checkpoint: Checkpoint) -> set[str]:
    """The small files that its engine reads. For a hub model, they do not depend on which weights are downloaded."""
    index = WEIGHTS_INDEX if checkpoint.revision and not checkpoint.named_weights else checkpoint.weights_index()
    names = {GENERATION_CONFIG, QUANT_CONFIG, index, MISTRAL_CONFIG if checkpoint.has_mistral_config else None}
    if checkpoint.takes_other_formats:
        settings = {file.name for pattern in other_formats.SETTINGS_PATTERNS for file in checkpoint.path.glob(pattern)}
        names |= {name for name in settings - {WEIGHTS_INDEX, ADAPTER_CONFIG} if not name.startswith(".")}
    return {name for name in names if name and (checkpoint.path / name).is_file()}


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


def _download(
    name: str, revision: str | None, files: list[str], *, ignored: list[str] | None = None, progress: bool = False
) -> Path:
    try:
        bars = None if progress else _NoBar
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=files, ignore_patterns=ignored, tqdm_class=bars
        )
        return Path(folder)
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
