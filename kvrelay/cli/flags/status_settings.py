"""The flags of `kvrelay status`."""

import re

from pydantic import Field, field_validator

from kvrelay.benchmarks.harness.client.settings import ClientSettings

STATUS_FLAGS = ("api_key", "timeout_s", "watch", "request")


class StatusSettings(ClientSettings):
    timeout_s: float = Field(default=10, gt=0, le=10**6, description="The longest that the answer may take.")
    watch: bool = Field(default=False, description="Show it anew each second, until Ctrl-C.")
    request: str | None = Field(
        default=None, description="Show only the recent request with this id: its reply's, or its x-request-id."
    )

    @field_validator("request")
    @classmethod
    def _is_an_id(cls, text: str | None) -> str | None:
        """A URL's path cannot end in `.` or `..`."""
        if text is not None and not re.fullmatch(r"(?!\.\.?$)[A-Za-z0-9_.:=/+-]{1,128}", text := text.strip()):
            raise ValueError("an id has up to 128 letters, digits and _.:=/+-, as in req_56c7bf62 or chatcmpl-0e1d7a9c")
        return text
