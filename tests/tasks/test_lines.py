from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from entrance_lens.tasks import lines


@given(st.lists(st.text("ab\n", max_size=12), max_size=8), st.sampled_from([2, lines.MOST_REMEMBERED]))
def test_it_agrees_with_reading_every_line_whatever_was_read_before(texts, remembered):
    any_line = lines.AnyLine(lambda line: "aab" in line)
    with mock.patch.object(lines, "MOST_REMEMBERED", remembered):
        for text in (whole[:length] for whole in texts for length in range(len(whole) + 1)):
            assert (any_line(text), any_line(text, "b")) == ("aab" in text, "aab" in text + "b")
