"""The results as an SVG bar chart: a band for each job at its usual size, a column per measure."""

from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.peers.results import Row, in_short
from benchmarks.peers.roster import OURS, ROSTER

_MARGIN, _NAMES, _COLUMN, _LONGEST_BAR, _LINE = 12, 140, 240, 160, 17  # pixels


def render(rows: Sequence[Row], names: Sequence[str]) -> str:
    most_workers = max((row.workers for row in rows if row.group == "workers"), default=0)
    bands: dict[str, list[Row]] = {}
    for row in rows:
        if not row.tenfold and row.workers == (most_workers if row.group == "workers" else 0):
            bands.setdefault(row.job + ": memory" * bool(row.workers), []).append(row)

    band_height = (len(names) + 3) * _LINE
    width = _NAMES + _COLUMN * max(map(len, bands.values()), default=3)
    height = 2 * _LINE + band_height * len(bands)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(_MARGIN, 20, "Less is better; the least is in bold. Each panel has its own scale."),
    ]
    for number, (title, band) in enumerate(bands.items()):
        top = 3 * _LINE + number * band_height
        lines.append(_text(_MARGIN, top, title, bold=True))
        for place, name in enumerate(names, 2):
            lines.append(_text(_MARGIN, top + place * _LINE, ROSTER[name].title))
        for column, row in enumerate(band):
            lines += _panel(row, names, _NAMES + column * _COLUMN, top + _LINE)
    return "\n".join([*lines, "</svg>\n"])


def _panel(row: Row, names: Sequence[str], x: int, y: int) -> Iterator[str]:
    yield _text(x, y, row.label)
    figures = row.figures().values()
    for name in names:
        y += _LINE
        if isinstance(cell := row.cells[name], str):
            yield _text(x, y, in_short(cell))
            continue
        # Memory that was added can read as zero or less.
        length = max(round(_LONGEST_BAR * cell / max(figures)), 1) if cell > 0 else 0
        colour = "#0072B2" if name == OURS else "#B0B0B0"
        bar = f'<rect x="{x}" y="{y - 11}" width="{length}" height="13" fill="{colour}"/>'
        yield bar + _text(x + length + 4, y, row.format(cell), bold=cell == min(figures))


def _text(x: int, y: int, words: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' * bold
    return f'<text x="{x}" y="{y}"{weight}>{escape(words)}</text>'
