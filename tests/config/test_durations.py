import pytest

from gpuwb.config.durations import duration_s


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("600", 600), ("45s", 45), (" 2H30m", 9000), ("1.5h", 5400), ("1d", 86400), ("1d12h", 129600), ("soon", None)],
)
def test_a_length_of_time_is_read_in_each_spelling(text, seconds):
    assert duration_s(text) == seconds
