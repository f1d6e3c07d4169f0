import pytest

from autotune import files, units
from autotune.errors import BadInput


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("512", 512), ("40 GB", 40 * 10**9), ("1.5gib", 3 << 29), ("16\u00a0Mi", 16 << 20)],
)
def test_sizes(text, size_bytes):
    assert units.parse_size(text) == size_bytes


@pytest.mark.parametrize("text", ["", "40G", "1,5 GB", "-1MiB", "0.5", "nan", "1e30GiB", "1\0GiB"])
def test_doubtful_sizes_are_refused(text):
    with pytest.raises(BadInput):
        units.parse_size(text)


@pytest.mark.parametrize(("text", "seconds"), [("1h30m", 5400), ("2 Min 5s", 125), (90, 90)])
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["1:30", "1h30", "soon", "5ms"])
def test_doubtful_durations_are_refused(text):
    with pytest.raises(BadInput, match="not a duration"):
        units.parse_duration(text)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    files.write_atomic(tmp_path / "kept", "old")
    with pytest.raises(UnicodeEncodeError):
        files.write_atomic(tmp_path / "kept", "\ud800")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept": "old"}
