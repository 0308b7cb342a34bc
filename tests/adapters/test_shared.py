import pytest

from runtrace.plugin import adapter, tracker


@pytest.mark.parametrize(
    ("distribution", "words"),
    [("no-such-runtime", "none is installed"), ("pytest", "or later, and 9")],
)
def test_a_missing_or_old_runtime_is_named(distribution, words):
    with pytest.raises(ImportError, match=rf"needs {distribution} 1000\.0 .*\[extra\]") as error:
        adapter.require(distribution, "1000.0", "extra")
    assert words in str(error.value)


def test_what_an_adapter_tracks_is_bounded():
    tracked = tracker.Bounded(3)
    for number in range(10):
        tracked.keep(number, number)
    assert list(tracked) == [7, 8, 9]
