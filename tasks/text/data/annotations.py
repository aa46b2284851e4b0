"""The gold answers of the two extraction tasks, from the forms in which their corpora are published."""

import json
import re
from collections.abc import Iterator
from typing import Any

from quintain.core.errors import QuintainError
from quintain.tasks.text.tasks import CLAUSE_END, ROLES, Items

_CCKS_ROLES = ("reason", "result")
_CCKS_ARGUMENTS = ("product", "region", "industry")
_BACKWARDS = 3
"""How much further away an effect seems when it comes before its cause."""

Span = tuple[int, int]


def causal_spans(text: str, record: dict[str, Any]) -> Items | None:
    """The spans of a record's causes and effects, or None if one of its strings is not in the text.

    Strings come without offsets. Of a string's several mentions, that nearest to the other side's is taken.
    """
    spans: list[tuple[int, ...]] = []
    for sides in _relations(record):
        mentions = [[_mentions(text, word, sides[0] + sides[1]) for word in side] for side in sides]
        if not all(found for side in mentions for found in side):
            return None
        for role, side in enumerate(mentions):
            others = [span for found in mentions[1 - role] for span in found]
            spans += [(*_nearest(found, others, role), role) for found in side]
    kept: list[tuple[int, ...]] = []
    for start, end, role in sorted(spans, key=lambda span: (span[0] - span[1], span)):
        if not any(role == other[2] and start < other[1] and other[0] < end for other in kept):
            kept.append((start, end, role))  # Tags cannot hold a span inside another of its role.
    return frozenset(kept)


def _relations(record: dict[str, Any]) -> list[list[list[str]]]:
    if all(role in record for role in ROLES):
        return [[_strings(record[role]) for role in ROLES]]
    relations = _parsed(record.get("result"))
    if not isinstance(relations, list) or not all(isinstance(each, dict) for each in relations):
        raise QuintainError("it needs the columns 'cause' and 'effect', or CCKS's list of relations as 'result'")
    relations = [{name.casefold(): value for name, value in each.items()} for each in relations]
    return [
        [
            [word for kind in _CCKS_ARGUMENTS for word in _strings(each.get(f"{role}_{kind}"), split=True)]
            for role in _CCKS_ROLES
        ]
        for each in relations
    ]


def _parsed(value: Any) -> Any:
    """A list that a spreadsheet's cell holds as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value.startswith("[") else value
    except json.JSONDecodeError:
        return value


def _strings(value: Any, split: bool = False) -> list[str]:
    value = _parsed(value)
    if not isinstance(value, list):
        value = str(value or "").split(",") if split else [value or ""]
    return [word for each in value if (word := str(each).strip())]


def _mentions(text: str, word: str, words: list[str]) -> list[Span]:
    """Where a string stands; if possible, not as a part of a longer one of `words`."""

    def find(word: str) -> list[Span]:
        return [match.span() for match in re.finditer(re.escape(word), text)]

    longer = [span for other in words if word in other and word != other for span in find(other)]
    found = find(word)
    return [span for span in found if not any(start <= span[0] < end for start, end in longer)] or found


def _nearest(found: list[Span], others: list[Span], role: int) -> Span:
    def gap(span: Span) -> float:
        ahead = [(other[0] - span[0]) * (-1 if role else 1) for other in others if other != span]
        return min((step if step > 0 else -step * _BACKWARDS for step in ahead), default=float("inf"))

    return min(found, key=gap)


def _pairs(place: str, written: str, clauses: int) -> Items:
    pairs = re.findall(r"[(\[]\s*(\d+)\s*,\s*(\d+)\s*[)\]]", written)
    if not pairs or not all(1 <= int(clause) <= clauses for pair in pairs for clause in pair):
        raise QuintainError(f"{place} needs (emotion, cause) pairs of clauses that are numbered from 1 to {clauses}.")
    return frozenset((int(emotion) - 1, int(cause) - 1) for emotion, cause in pairs)


def clause_pairs(place: str, clauses: Any, pairs: Any) -> tuple[str, Items | None]:
    """From a table's record: a list of clauses or one on each line, and pairs such as (7,9) or [[7, 9]]."""
    clauses = _parsed(clauses)
    clauses = clauses if isinstance(clauses, list) else str(clauses or "").splitlines()
    text = CLAUSE_END.join(" ".join(str(clause).split()) for clause in clauses)
    return text, _pairs(place, str(pairs), len(clauses)) if text.strip() else None


def ecpe_documents(name: str, content: str) -> Iterator[tuple[str, str, Items]]:
    """The place, text and pairs of each document in the format of Xia and Ding (2019)."""
    lines = ((number, line.strip()) for number, line in enumerate(content.split("\n"), 1) if line.strip())
    begun = False
    for number, line in lines:
        place = f"{name}, line {number}"
        head = re.fullmatch(r"\S+\s+(\d+)", line)
        if not head and not begun:
            continue  # A title.
        if not head:
            raise QuintainError(f"{place} should hold a document's id and its number of clauses.")
        begun, count = True, int(head[1])
        pairs = _pairs(place, next(lines, (0, ""))[1], count)
        clauses = []
        for index in range(1, count + 1):
            cells = next(lines, (0, ""))[1].split(",", 3)
            if len(cells) < 4 or cells[0].strip() != str(index):
                raise QuintainError(f"{place}: clause {index} is missing, or is not `index,emotion,keyword,words`.")
            clauses.append("".join(cells[3].split()))
        yield place, CLAUSE_END.join(clauses), pairs
    if not begun:
        raise QuintainError(f"{name} is not in the ECPE format: no line holds an id and a number of clauses.")
