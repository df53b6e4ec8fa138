from datetime import datetime
from types import SimpleNamespace

import pytest

from kvrelay.frontend.prompt.templates import sandbox


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    """Some templates print today's date, and tests compare one rendering with the next."""
    monkeypatch.setattr(sandbox, "datetime", fixed := SimpleNamespace(now=lambda: datetime(2026, 6, 15)))
    return fixed
