import tracemalloc

from turnkeep.core import text_cache
from turnkeep.core.messages import tokens
from turnkeep.core.summary import choosing
from turnkeep.core.summary.quotes import Quote


def test_a_text_is_worked_on_once_until_the_cache_is_full_or_emptied():
    asked = []

    @text_cache.remembered(1000)
    def repeated(text, times=1):
        asked.append(text)
        return text * times

    assert [repeated("a"), repeated("a"), repeated("a", 2)] == ["a", "a", "aa"]
    assert asked == ["a", "a"]
    repeated("b" * 800)
    repeated("a")
    text_cache.forget_all()
    repeated("a")
    assert asked == ["a", "a", "b" * 800, "a", "a"]


def test_the_memory_kept_for_long_quotes_is_bounded():
    tokens.load()
    tracemalloc.start()
    try:
        for number in range(300):
            choosing.size_of([Quote("User", f"{number}" + " information" * 2500)])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 4 * 2**20  # of 9 MB
