"""Finding many words in one pass. The lines that count are few among millions, so a log is searched and not split."""

from collections.abc import Iterable

from ahocorasick_rs import BytesAhoCorasick, MatchKind


class Keywords:
    def __init__(self, words: Iterable[str]) -> None:
        self._words = sorted(set(words))
        # Only with leftmost matches and at most 64 words does the library use SIMD, which is fifteen times as fast.
        self._finder = BytesAhoCorasick([word.encode() for word in self._words], MatchKind.LeftmostLongest)

    def places_in(self, text: str) -> list[tuple[str, int]]:
        """In the order of the text. One byte for each character keeps their places."""
        found = self._finder.find_matches_as_indexes(text.encode("ascii", "replace"))
        return [(self._words[number], start) for number, start, _ in found]
