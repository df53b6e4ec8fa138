"""Chooses a checkpoint's template, parsers and extension, from the flags and the families' own declarations."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.families.registry import GENERIC, D, Registry, find, load_registry
from kvrelay.frontend.parsing.reasoning import ModelFacts, ReasoningParser
from kvrelay.frontend.parsing.tools import ToolFormat
from kvrelay.frontend.prompt.model_family import ModelFamily
from kvrelay.frontend.prompt.templates.resolution import Templates

logger = logging.getLogger(__name__)

_TAUGHT_FORMAT = "hermes"  # The one that models have seen most of.

P = TypeVar("P", ReasoningParser, ToolFormat)


def check_names(config: ServeConfig) -> None:
    """Loads every family and plug-in, and refuses an unknown name, before anything slow has started."""
    registry = load_registry()
    _named(registry.reasoning_parsers, config.reasoning_parser, "--reasoning-parser")
    _named(registry.tool_formats, config.tool_call_parser, "--tool-call-parser")
    _named(registry.extensions, config.serving_extension, "--serving-extension")


def select_family(
    config: ServeConfig, checkpoint: Checkpoint, tokenizer: Tokenizer, registry: Registry | None = None
) -> ModelFamily:
    registry = registry or load_registry()
    templates = Templates(tokenizer, config.chat_template)
    template = templates.choose(with_tools=True)
    facts = ModelFacts(
        # Not the whole path, whose other folders could say anything.
        checkpoint.name.rstrip("/").rpartition("/")[2],
        _known_model_type(registry, checkpoint.model_types),
        template.source if template else None,
        tuple(tokenizer.vocabulary.added.values()),
    )
    chosen, why_reasoning = _choose_reasoning(registry, config.reasoning_parser, facts)
    reasoning = chosen and chosen.adapt(chosen, facts)
    # A renderer in code may open a block.
    may_start_inside = template is None or bool(reasoning and reasoning.starts_inside != "never")
    if reasoning and template and template.opens_with(reasoning.start):
        # The template opens reasoning itself, and may leave it closed after a tool's result.
        reasoning, may_start_inside = replace(reasoning, starts_inside="never"), True
    tool_format, why_tools = _choose_tool_format(registry, config.tool_call_parser, facts)
    # A model with no known format is taught one, by the prompt.
    unknown = tool_format is None and config.tool_call_parser is None
    taught_format = registry.tool_formats.get(_TAUGHT_FORMAT) if unknown else None

    placer = registry.extension_for_parser(chosen.name if chosen else None)
    if config.serving_extension is None:
        extension = registry.extension_for_model(facts.model_type)
    elif named := _named(registry.extensions, config.serving_extension, "--serving-extension"):
        extension, placer = named, named if chosen and chosen.name in named.reasoning_parsers else placer
    else:
        extension = placer = GENERIC

    tools = f"{tool_format.name} ({why_tools})" if tool_format else None
    if taught_format and template:
        tools = f"{taught_format.name} (none is known, so the system prompt teaches it)"
    in_code = f"the {extension.name} extension's, in code" if extension.renders else None
    extensions = dict.fromkeys(e.name for e in (extension, placer) if e is not GENERIC)
    summary: dict[str, str | None] = {
        "template": (templates.choose() or template).origin if template else in_code,
        "reasoning": f"{reasoning.name} ({why_reasoning})" if reasoning else None,
        "tools": tools,
        "extension": ", ".join(extensions) or None,
    }
    return ModelFamily(
        templates,
        reasoning,
        may_start_inside,
        tool_format,
        taught_format,
        extension,
        placer,
        list(registry.reasoning_parsers.values()),
        list(registry.tool_formats.values()),
        summary,
    )


def _known_model_type(registry: Registry, model_types: list[str]) -> str | None:
    """A wrapper that no family claims, such as a multimodal one, writes as the language model inside it does."""
    claimed = {
        *(kind for parser in registry.reasoning_parsers.values() for kind in parser.model_types),
        *(kind for tool_format in registry.tool_formats.values() for kind in tool_format.model_types),
        *(kind for extension in registry.extensions.values() for kind in extension.model_types),
    }
    return min(model_types, key=lambda kind: kind not in claimed, default=None)


def _named(table: dict[str, D], name: str | None, flag: str) -> D | None:
    """What a flag names. None if it is unset or says `none`."""
    if name is None or name.lower() == "none":
        return None
    if (item := find(table, name)) is None:
        raise StartupError(f"{flag} {name} is not known. The choices are: {', '.join(sorted(table))}, none.")
    return item


def _choose_reasoning(registry: Registry, flag: str | None, facts: ModelFacts) -> tuple[ReasoningParser | None, str]:
    parsers = registry.reasoning_parsers
    if flag is not None:
        return _named(parsers, flag, "--reasoning-parser"), "from the flag"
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
        return _named(formats, flag, "--tool-call-parser"), "from the flag"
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
