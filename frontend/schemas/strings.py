"""A string's schema as regexes, for a value that is written with no quoting."""

from llguidance import LLMatcher, regex_to_lark

from kvrelay.frontend.schemas.normal_form import JsonSchema
from kvrelay.frontend.schemas.patterns import whole_text

_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_LEAP_YEAR = r"(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_DATE = rf"(?:[0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"(?:{_CLOCK}:[0-5][0-9]|[0-2][0-9]:[1245][49]:60)(?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = r"[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_SECONDS = r"[0-9]+(?:\.[0-9]+)?S"
_HOURS = rf"T(?:[0-9]+H(?:[0-9]+M)?(?:{_SECONDS})?|[0-9]+M(?:{_SECONDS})?|{_SECONDS})"
_DAYS = r"(?:[0-9]+Y(?:[0-9]+M)?(?:[0-9]+D)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
# What pydantic writes under these formats. It counts as valid, though RFC 3339 is narrower.
WIDER_FORMATS = {
    "time": rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?",
    "duration": rf"-?P(?:{_DAYS}(?:{_HOURS})?|{_HOURS})",
}
# Each matches every valid text. The check finds the few others.
_FORMATS = {
    "date": _DATE,
    "time": f"{_TIME}|{WIDER_FORMATS['time']}",
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P[0-9]+W|{WIDER_FORMATS['duration']}",
    "uuid": r"[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": r"[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*",
    "hostname": _HOST,
    "email": rf'(?:{_ATOM}(?:\.{_ATOM})*|"[ -~]*")@(?:{_HOST}|\[[!-~]+\])',
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-\[\]_a-z~]*",
}
_MAX_COUNT = 2**31


def string_regexes(schema: JsonSchema) -> list[str]:
    """A valid string matches all of them in full. This compiles, so it belongs in a process with limits."""
    found = [_FORMATS[name]] if (name := schema.get("format")) in _FORMATS else []
    if isinstance(schema.get("pattern"), str):
        pattern = regex_to_lark(whole_text(schema["pattern"]), "dw")
        if not LLMatcher.validate_grammar(f"start: /{pattern}/"):
            found.append(pattern)
    least, most = min(schema.get("minLength", 0), _MAX_COUNT), schema.get("maxLength", _MAX_COUNT)
    if least or most < _MAX_COUNT:
        found.append(f"(?s:.){{{least},{most if most < _MAX_COUNT else ''}}}")
    return found
