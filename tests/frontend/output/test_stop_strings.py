from hypothesis import given
from hypothesis import strategies as st

from kvrelay.frontend.output.stop_strings import StopMatcher


def expected(text, stops):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ending))], True
    return text, False


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_any_cutting_stops_where_reading_a_character_at_a_time_would(pieces, stops):
    matcher, sent = StopMatcher(stops), ""
    for piece in pieces:
        sent += "" if matcher.stopped else matcher.push(piece)
    assert (sent + matcher.flush(), bool(matcher.stopped)) == expected("".join(pieces), stops)


def test_only_what_could_become_a_stop_string_is_held():
    matcher = StopMatcher(["END"])
    assert [matcher.push(piece) for piece in ["the E", "N", "Ough"]] == ["the ", "", "ENOugh"]


def test_a_stop_string_that_was_let_through_does_not_stop_later():
    matcher = StopMatcher(["a", "aab"])
    assert matcher.push("xa", may_stop=False) + matcher.push("y") == "xay" and not matcher.stopped
