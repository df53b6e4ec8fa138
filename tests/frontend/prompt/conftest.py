import pytest
from transformers.utils import chat_template_utils


@pytest.fixture(autouse=True)
def same_date_in_transformers(fixed_date, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", fixed_date)
