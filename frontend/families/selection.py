"""Chooses a checkpoint's template, parsers and extension, from the flags and the families' own declarations."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.families.registry import GENERIC, Registry, load_registry, require
from kvrelay.frontend.parsing.reasoning import ModelFacts, ReasoningParser
from kvrelay.frontend.parsing.tools import ToolFormat
from kvrelay.frontend.prompt.templates.resolution import Templates

logger = logging.getLogger(__name__)

_TAUGHT_FORMAT = "hermes"  # The one that models have seen most of.

P = TypeVar("P", ReasoningParser, ToolFormat)


def check_names(config: ServeConfig) -> None:
    """Loads every family and plug-in, and refuses an unknown name, before anything slow has started."""
    registry = load_registry()
    if _names_one(config.reasoning_parser):
        require(registry.reasoning_parsers, config.reasoning_parser or "", "--reasoning-parser")
    if _names_one(config.tool_call_parser):
        require(registry.tool_formats, config.tool_call_parser or "", "--tool-call-parser")
    if _names_one(config.serving_extension):
        require(registry.extensions, config.serving_extension or "", "--serving-extension")


class ModelFamily:
    def __init__(
        self, config: ServeConfig, checkpoint: Checkpoint, tokenizer: Tokenizer, registry: Registry | None = None
    ) -> None:
        registry = registry or load_registry()
        self.templates = Templates(tokenizer, config.chat_template)
        template = self.templates.choose(with_tools=True)
        facts = ModelFacts(
            # Not the whole path, whose other folders could say anything.
            checkpoint.name.rstrip("/").rpartition("/")[2],
            checkpoint.config.get("model_type"),
            template.source if template else None,
            tuple(tokenizer.vocabulary.added.values()),
        )
        reasoning, why_reasoning = _choose_reasoning(registry, config.reasoning_parser, facts)
        self.reasoning = reasoning and reasoning.adapt(reasoning, facts)
        # Whether a reply can begin inside reasoning. A renderer in code may open a block.
        self.may_start_inside = template is None or bool(self.reasoning and self.reasoning.starts_inside != "never")
        if self.reasoning and template and template.opens_with(self.reasoning.start):
            # It opens a block where it wants one, and after a tool's result may not.
            self.reasoning, self.may_start_inside = replace(self.reasoning, starts_inside="never"), True
        self.tool_format, why_tools = _choose_tool_format(registry, config.tool_call_parser, facts)
        # A model with no known format is taught one, by the prompt.
        unknown = self.tool_format is None and config.tool_call_parser is None
        self.taught_format = registry.tool_formats.get(_TAUGHT_FORMAT) if unknown else None

        if config.serving_extension is None:
            self.extension = registry.extension_for_model(facts.model_type)
            self.placer = registry.extension_for_parser(reasoning.name if reasoning else None)
        elif _names_one(config.serving_extension):
            self.extension = self.placer = require(registry.extensions, config.serving_extension, "--serving-extension")
            if not (reasoning and reasoning.name in self.extension.reasoning_parsers):
                self.placer = registry.extension_for_parser(reasoning.name if reasoning else None)
        else:
            self.extension = self.placer = GENERIC

        tools = f"{self.tool_format.name} ({why_tools})" if self.tool_format else None
        if self.taught_format and template:
            tools = f"{self.taught_format.name} (none is known, so the system prompt teaches it)"
        in_code = f"the {self.extension.name} extension's, in code" if self.extension.renders else None
        extensions = dict.fromkeys(e.name for e in (self.extension, self.placer) if e is not GENERIC)
        self.summary: dict[str, str | None] = {
            "template": (self.templates.choose() or template).origin if template else in_code,
            "reasoning": f"{self.reasoning.name} ({why_reasoning})" if self.reasoning else None,
            "tools": tools,
            "extension": ", ".join(extensions) or None,
        }


def _names_one(flag: str | None) -> bool:
    return flag is not None and flag.lower() != "none"


def _choose_reasoning(registry: Registry, flag: str | None, facts: ModelFacts) -> tuple[ReasoningParser | None, str]:
    parsers = registry.reasoning_parsers
    if flag is not None:
        return require(parsers, flag, "--reasoning-parser") if _names_one(flag) else None, "from the flag"
    if claimants := [parser for parser in reversed(parsers.values()) if facts.model_type in parser.model_types]:
        chosen = next((parser for parser in claimants if parser.applies(facts)), None)
        if chosen and len(claimants) > 1 and facts.template is None:
            logger.warning("There is no template to tell this model's kind by, so %s is a guess.", chosen.name)
        return chosen, "from model_type"
    inferred = _by_template(parsers.values(), facts)
    if inferred and inferred.starts_inside == "always":
        # A wrong guess must not swallow answers, so only the prompt or the model may open reasoning.
        inferred = replace(inferred, starts_inside="never")
    return inferred, "inferred from the template"


def _choose_tool_format(registry: Registry, flag: str | None, facts: ModelFacts) -> tuple[ToolFormat | None, str]:
    formats = registry.tool_formats
    if flag is not None:
        return require(formats, flag, "--tool-call-parser") if _names_one(flag) else None, "from the flag"
    # The template comes first: one model_type may stand for several formats, or for no tools at all.
    if inferred := _by_template(formats.values(), facts):
        return inferred, "inferred from the template"
    claimants = (candidate for candidate in reversed(formats.values()) if facts.model_type in candidate.model_types)
    return next(claimants, None) if "tools" in (facts.template or "tools") else None, "from model_type"


def _by_template(candidates: Iterable[P], facts: ModelFacts) -> P | None:
    source = facts.template or ""
    matches = [c for c in candidates if c.template_markers and all(marker in source for marker in c.template_markers)]
    return max(
        reversed(matches), key=lambda c: (len(c.template_markers), len("".join(c.template_markers))), default=None
    )
