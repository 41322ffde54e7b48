"""Users' text, on its way to a terminal or a log."""


def printable(text: str) -> str:
    """Escape control characters, which a terminal would obey and not show."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
