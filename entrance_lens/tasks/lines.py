"""Reading a completion after each new token, without reading its finished lines again."""

from collections.abc import Callable

MOST_REMEMBERED = 1 << 17


class AnyLine:
    """Whether any line of a text passes a test.

    >>> AnyLine(str.isdigit)("one\\n2\\nthree"), AnyLine(str.isdigit)("one\\ntw")
    (True, False)
    """

    def __init__(self, test: Callable[[str], object]) -> None:
        self.test = test
        self.known: dict[int, bool] = {}
        """The answers for runs of finished lines, by their hashes, since the texts would take far more memory."""

    def __call__(self, text: str, ahead: str = "") -> bool:
        """`ahead` is added to the last line."""
        finished, _, last = text.rpartition("\n")
        return self._in_finished(finished) or bool(self.test(last + ahead))

    def _in_finished(self, lines: str) -> bool:
        unread = []
        while lines and (key := hash(lines)) not in self.known:
            lines, _, line = lines.rpartition("\n")
            unread.append((key, line))
        found = bool(lines) and self.known[key]
        if len(self.known) > MOST_REMEMBERED:
            self.known.clear()
        for key, line in reversed(unread):
            found = self.known[key] = found or bool(self.test(line))
        return found
