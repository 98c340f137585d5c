import pytest

from trouper.errors import JobError
from trouper.units import parse_bytes, parse_seconds


def test_sizes_and_times_are_read_as_people_write_them():
    sizes = [parse_bytes(text, "--size") for text in ("12B", "500MB", "8GiB", "8Gi", "1.5 g", " 2tb ")]
    assert sizes == [12, 5e8, 8 * 2**30, 8 * 2**30, 1.5e9, 2e12]
    assert [parse_seconds(text, "--time") for text in ("90s", "45m", "1.5H", "30 d")] == [90, 2700, 5400, 2_592_000]


@pytest.mark.parametrize("text", ["", "-1", "nan", "8 GiBs", "30x", "50", "0d"])
def test_others_are_refused_with_an_example(text):
    for parse in (parse_bytes, parse_seconds):
        with pytest.raises(JobError, match=r"--option takes a .* such as"):
            parse(text, "--option")
