"""Tenants, and the file that names them."""

import difflib
import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, NamedTuple

import yaml
from pydantic import Field, StringConstraints, TypeAdapter, ValidationError

from kvrelay.core.protocol.wire import PRIORITIES, STANDARD, Flow

VERSION = 1
DIGEST_PREFIX = "sha256:"
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
NAME_RULE = "up to 63 letters, digits, dots, dashes and underscores, and begins with a letter or a digit"

_KEY = re.compile(r"[!-~]+")
# Meant as no value, or as one that another program fills in. As a key it is easy to guess, and as a group it shares.
_PLACEHOLDER = re.compile(r"none|nil|true|false|yes|no|on|off|\$.*|.*\$\{.*|\{\{.*|<.*>|%.*%", re.IGNORECASE)
_MISTYPED_DIGEST = re.compile(r"sha[-_]?256\W", re.IGNORECASE)
_THOUSANDS = re.compile(r".*\.\d{3}")
_DIGEST = re.compile(r"[0-9a-f]{64}")
_GLOB = re.compile(r"[?[]")  # In an adapter's name, these stand for themselves.


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    admin: bool = False
    weight: float = 1.0
    priority: int = STANDARD  # An index into `PRIORITIES`.
    cache_group: str | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrent: int | None = None
    adapters: tuple[str, ...] | None = None  # Names, in which * stands for any text. None: every adapter.

    def may_use(self, adapter: str) -> bool:
        return self.adapters is None or any(fnmatchcase(adapter, _GLOB.sub(r"[\g<0>]", it)) for it in self.adapters)

    @property
    def has_limits(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.max_concurrent)

    @property
    def flow(self) -> Flow:
        """Of its requests that do not lower their class."""
        return Flow(self.name, self.priority, self.weight)

    @property
    def salt(self) -> str:
        """Goes before a request's own `cache_salt`. No name has a colon, so no request can reach another's."""
        return f"group:{self.cache_group}:" if self.cache_group else f"tenant:{self.name}:"


# Who holds a key of --api-key or --api-key-file, beside a tenants file. No name in the file begins like this.
KEY_HOLDER = Tenant("_api_key", admin=True)


class Tenants(NamedTuple):
    by_name: dict[str, Tenant]
    by_digest: dict[bytes, Tenant]


class TenantsFileError(ValueError):
    """Its message names a line, and quotes nothing that could be a key."""


def salted(tenant: Tenant | None, cache_salt: str) -> str:
    """With no tenant a salt is marked too, since the caches outlast the removal of a tenants file."""
    return tenant.salt + cache_salt if tenant else cache_salt and f"anyone:{cache_salt}"


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def parse_tenants(text: str) -> Tenants:
    top = _compose(text)
    if top is None:
        raise TenantsFileError("it is empty")
    parts = {name: (key, node) for name, key, node in _pairs(top, "the file", "`version: 1` and `tenants:`")}
    if "version" not in parts:
        raise _at(top, f"the file must begin with `version: {VERSION}`")
    if (version := parts["version"][1]).value != str(VERSION):
        raise _at(version, f"this kvrelay reads version {VERSION} of the file")
    for name, (key, _) in parts.items():
        if name not in ("version", "tenants"):
            raise _at(key, "the file has only `version` and `tenants`, and each tenant is indented under `tenants`")
    listed = parts.get("tenants", (top, None))[1]
    if listed is None or not listed.value:
        raise _at(listed or top, "the file names no tenant under `tenants`")
    tenants = Tenants({}, {})
    for name, key, node in _pairs(listed, "`tenants`", "`NAME: {keys: [...]}` lines"):
        if not NAME.fullmatch(name):
            raise _at(key, f"a tenant's name has {NAME_RULE}")
        tenant, keys = _tenant(name, key, node)
        tenants.by_name[name] = tenant
        for item in keys:
            if (owner := tenants.by_digest.setdefault(_digest(item), tenant)) is not tenant:
                raise _at(item, f"{owner.name} has this key too")
    return tenants


def _compose(text: str) -> yaml.Node | None:
    """Nodes keep their lines, and each value as it was typed. YAML would read the key 0123 as 83."""
    try:
        top: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line.
        mark, problem = error.problem_mark or error.context_mark, error.problem
        if isinstance(error, yaml.composer.ComposerError) and error.context is None:
            problem = "a value that begins with * needs quotes"
        elif "'\\t'" in str(problem):
            problem = "YAML takes no tabs, so indent with spaces"
        raise TenantsFileError(f"line {mark.line + 1 if mark else 1} is not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise TenantsFileError(f"line {line} has a control character") from None
    except OverflowError:
        raise TenantsFileError("an escape in it stands for no character") from None
    except RecursionError:
        raise TenantsFileError("it is nested too deeply") from None
    return top


def _pairs(node: yaml.Node, what: str, shape: str) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode):
        raise _at(node, f"{what} must hold {shape}")
    lines: dict[str, int] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _at(key, f"{what} must hold {shape}")
        if key.value in lines:
            raise _at(key, f"this repeats a name from line {lines[key.value]}")
        lines[key.value] = key.start_mark.line + 1
        yield key.value, key, value


def _reader(kind: Any) -> Callable[[str], Any]:
    return TypeAdapter(kind).validate_python


_LIMIT = _reader(Annotated[int, Field(ge=1, le=10**15)]), "a whole number above 0. Leave it out for no limit"
_SETTINGS: dict[str, tuple[Callable[[str], Any], str]] = {
    "admin": (_reader(bool), "true or false"),
    "weight": (_reader(Annotated[float, Field(ge=1e-3, le=1e6)]), "a number from 0.001 to 1000000"),
    "priority": (lambda text: PRIORITIES.index(text.lower()), "interactive, standard or batch"),
    "cache-group": (
        _reader(Annotated[str, StringConstraints(pattern=f"^{NAME.pattern}$")]),
        f"a name that has {NAME_RULE}",
    ),
    "requests-per-minute": _LIMIT,
    "tokens-per-minute": _LIMIT,
    "max-concurrent": _LIMIT,
}


def _tenant(name: str, at: yaml.Node, node: yaml.Node) -> tuple[Tenant, list[yaml.Node]]:
    settings: dict[str, Any] = {}
    keys: list[yaml.Node] | None = None
    for typed, key, value in _pairs(node, "a tenant", "its settings, such as `{keys: [...]}`"):
        if (setting := typed.replace("_", "-")) == "keys":
            keys = value.value if isinstance(value, yaml.SequenceNode) else [value]
        elif setting == "adapters":
            settings["adapters"] = _adapters(name, value)
        elif setting not in _SETTINGS:
            close = difflib.get_close_matches(setting.lower(), known := ["keys", *_SETTINGS, "adapters"], n=1)
            hint = f"Did you mean `{close[0]}`" if close else f"It takes {', '.join(known)}"
            raise _at(key, f"{name} has an unknown setting. {hint}{'?' * bool(close)}")
        elif (field := setting.replace("-", "_")) in settings:
            raise _at(key, f"{name} has `{setting}` twice")
        elif not _is_null(value):
            read, rule = _SETTINGS[setting]
            if setting == "cache-group" and _is_placeholder(value):
                raise _at(value, f"`cache-group` of {name} must be a name. Leave it out to share no cache")
            if _SETTINGS[setting] is _LIMIT and _THOUSANDS.fullmatch(str(value.value)):
                raise _at(value, f"write `{setting}` of {name} with no dot between thousands")
            try:
                settings[field] = read(value.value if isinstance(value, yaml.ScalarNode) else "")
            except (ValidationError, ValueError):
                raise _at(value, f"`{setting}` of {name} must be {rule}") from None
    if keys is None:
        raise _at(at, f"{name} has no `keys`")
    return Tenant(name, **settings), keys


def _adapters(tenant: str, node: yaml.Node) -> tuple[str, ...]:
    """An empty value could mean none or all, so it is refused."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    for item in items:
        is_text = isinstance(item, yaml.ScalarNode) and not (_is_null(item) or _is_placeholder(item))
        if not (is_text and item.value.strip()) or (item is node and "," in item.value):
            rule = 'a list like [NAME, "team-*"]. Write [] for none, or leave it out for all'
            raise _at(item, f"`adapters` of {tenant} must be {rule}")
    return tuple(item.value.strip() for item in items)


def _digest(node: yaml.Node) -> bytes:
    if not isinstance(node, yaml.ScalarNode) or _is_null(node):
        raise _at(node, '`keys` must be a list like [KEY, "sha256:DIGEST"], with no blank after that colon')
    if _is_placeholder(node):
        raise _at(node, "this looks like no key, or like a variable, and none is filled in. For no keys, write []")
    if _MISTYPED_DIGEST.match(key := node.value.strip()):
        if not _DIGEST.fullmatch(digits := key.lower().removeprefix(DIGEST_PREFIX)):
            raise _at(node, f"`{DIGEST_PREFIX}` must be followed by 64 hexadecimal digits, as `kvrelay key` prints")
        if (digest := bytes.fromhex(digits)) == key_digest(b""):
            raise _at(node, "this is the digest of an empty key")
        return digest
    if not _KEY.fullmatch(key) or "," in key:
        raise _at(node, "a key is ASCII, with no blanks, commas or curly quotes. Write several as [A, B]")
    return key_digest(key.encode())


def _is_placeholder(node: yaml.Node) -> bool:
    return node.tag.startswith("!") or _PLACEHOLDER.fullmatch(str(node.value).strip()) is not None


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _at(node: yaml.Node, problem: str) -> TenantsFileError:
    return TenantsFileError(f"line {node.start_mark.line + 1}: {problem}")
