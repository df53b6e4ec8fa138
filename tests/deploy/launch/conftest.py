import shutil

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from kvrelay.deploy.launch import weights_download


@pytest.fixture
def snapshot(sized_snapshot, monkeypatch):
    """With no check that the model fits, as these configs leave their sizes out."""
    monkeypatch.setattr(weights_download, "check_fit", lambda *_: None)
    return sized_snapshot


@pytest.fixture
def sized_snapshot(tmp_path, monkeypatch):
    """The cache's folder, for a hub whose one repository is `tmp_path / "model"`."""
    source, folder = tmp_path / "model", tmp_path / "models--acme--model/snapshots/c0ffee"

    def download(name, *, allow_patterns, ignore_patterns=None, **_):
        files = [str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / file, folder / file)
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return folder
