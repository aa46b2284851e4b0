"""Fitting a table to a screen, so that no word or figure is broken across lines."""

import re
from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.table import Table

_LONGEST_WORD = 22
"""A longer one, such as a path or a Chinese sentence, may be broken."""
_WORD = re.compile(r"\[[^\]\n]*\]\S*|\S+")

Column = Sequence[str]
"""Its heading, and then its text in each row."""


def fitted(columns: Sequence[Column], width: int, keys: int) -> Iterator[Table]:
    """One table, or several if the columns cannot all stand side by side. Each begins with the first `keys`."""
    least = [min(_LONGEST_WORD, _widest(_WORD.findall("\n".join(column)))) for column in columns]
    for chosen in _groups(least, width, keys):
        whole = [_widest("\n".join(columns[index]).splitlines()) for index in chosen]
        gap = 2 if sum(whole) + 2 * (len(chosen) - 1) <= width else 1
        widths = _shared([least[index] for index in chosen], whole, width - gap * (len(chosen) - 1))
        grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap - 1, 0, 0))
        texts = [[_broken(text, own) for text in columns[index]] for index, own in zip(chosen, widths, strict=True)]
        for column, own in zip(texts, widths, strict=True):
            grid.add_column(column[0], width=own, overflow="fold")
        for row in zip(*(column[1:] for column in texts), strict=True):
            grid.add_row(*row)
        yield grid


def _widest(texts: Sequence[str]) -> int:
    return max(1, *map(cell_len, texts), 1)


def _groups(least: list[int], width: int, keys: int) -> Iterator[list[int]]:
    group = list(range(min(keys, len(least))))
    for index in range(keys, len(least)):
        if len(group) > keys and sum(least[each] + 1 for each in group) + least[index] > width:
            yield group
            group = group[:keys]
        group.append(index)
    yield group


def _shared(least: list[int], whole: list[int], room: int) -> list[int]:
    """Each column's least width and an equal share of the rest. One that needs less leaves more for the others."""
    widths = list(least)
    order = sorted(range(len(least)), key=lambda index: whole[index] - least[index])
    for done, index in enumerate(order):
        widths[index] = min(whole[index], least[index] + max(0, room - sum(widths)) // (len(order) - done))
    return widths


def _broken(text: str, width: int) -> str:
    """An interval goes on a line of its own, before it would be broken at its comma."""
    return "\n".join(line.replace(" [", "\n[") if cell_len(line) > width else line for line in text.split("\n"))
