"""A checkpoint's templates, parsers and extension, as `families/selection.py` has chosen them."""

from dataclasses import dataclass

from kvrelay.frontend.extensions import ServingExtension
from kvrelay.frontend.parsing.reasoning import ReasoningParser
from kvrelay.frontend.parsing.tools import ToolFormat
from kvrelay.frontend.prompt.templates.resolution import Templates


@dataclass(slots=True)
class ModelFamily:
    templates: Templates
    reasoning: ReasoningParser | None
    may_start_inside: bool  # A reply can begin inside reasoning.
    tool_format: ToolFormat | None
    taught_format: ToolFormat | None  # For a model with no known format. The prompt teaches it.
    extension: ServingExtension
    placer: ServingExtension  # The extension that puts a constraint in its place among the reasoning's markers.
    known_parsers: list[ReasoningParser]  # All that are registered. The template may show the markers of any.
    known_formats: list[ToolFormat]
    summary: dict[str, str | None]  # Each choice and its reason, for the banner.
