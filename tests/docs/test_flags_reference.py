"""The generated pages agree with the commands."""

import pytest

from kvrelay.core.config import ServeConfig, flag_name
from tests.docs.flags_reference import PAGES, REFERENCE, flags_page


@pytest.mark.parametrize("page", PAGES)
def test_a_generated_page_is_up_to_date(page):
    assert (REFERENCE / page).read_text() == PAGES[page](), "Run `python -m tests.docs.flags_reference`."


def test_each_setting_of_serve_has_a_row():
    rows = {line.split("`")[1].split()[0] for line in flags_page().splitlines() if line.startswith("| `")}
    assert {flag_name(field) for field in ServeConfig.model_fields} - rows == {"MODEL"}
