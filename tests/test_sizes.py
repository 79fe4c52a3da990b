import pytest

from menobit.sizes import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (90897632, 90897632),
        ("90,897,632", 90897632),
        (" 4.1 gb", 4_100_000_000),
        ("1.5GiB", 3 << 29),
        ("4e9", 4 * 10**9),
        (4e16, 4 * 10**16),
    ],
)
def test_parse_size_accepts_common_notations(text, size):
    assert parse_size(text) == size
