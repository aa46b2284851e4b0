"""Making a source's labels agree with a victim's outputs."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from quintain.core import delimited
from quintain.core.errors import QuintainError, suggest
from quintain.core.steps import Array
from quintain.tasks.images.data.source import Reader

_WAY_OUT = "List the victim's classes, in the order of its outputs, under `data.classes`."
_NUMBERED = re.compile(r"""(\d{1,9})[\s:,;]+["']?(.+?)["']?,?""")
_WNID = re.compile(r"(n\d{8})(?:[\W_]+(.*))?")


def plain(text: str) -> str:
    text = " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFKC", text).casefold())).strip()
    return str(int(text)) if text.isdecimal() else text


def _keys(name: str) -> list[list[str]]:
    """What a class may be known by, from the surest to the least: itself, its WordNet id, its words, a synonym."""
    match = _WNID.fullmatch(name)
    wnid, words = (match[1], match[2] or "") if match else ("", name)
    synonyms = [plain(each) for each in words.split(",")]
    return [[name], [wnid], [plain(words)], synonyms[:1], synonyms]


def _candidates(names: Sequence[str], classes: Sequence[str]) -> list[list[int]]:
    known: dict[tuple[int, str], set[int]] = defaultdict(set)
    for index, name in enumerate(classes):
        for tier, keys in enumerate(_keys(name)):
            for key in filter(None, keys):
                known[tier, key].add(index)
    tiers = ([known[tier, keys[0]] for tier, keys in enumerate(_keys(name))] for name in names)
    return [sorted(next(filter(None, found), ())) for found in tiers]


def relabelling(reader: Reader, classes: Sequence[str]) -> tuple[int, ...] | None:
    """The victim's number for each of the reader's labels, or None where the labels are those numbers."""
    names = reader.classes
    if not names:
        numbers, present = _numbers(classes), reader.present.tolist()
        if not numbers or 0 in numbers or not set(present) <= set(numbers):
            return None
        places = {number: place for place, number in enumerate(numbers)}  # Classes such as 1, 2, 3.
        return tuple(places.get(label, -1) for label in range(max(present) + 1))
    found = _candidates(names, classes)
    if reader.numbered and len(names) == len(classes) and all(i in each for i, each in enumerate(found) if each):
        return None
    if not reader.numbered and _numbers(names) and not any(name.isdecimal() for name in classes):
        return tuple(map(int, names))
    for label in reader.present.tolist():
        name, each = names[label], found[label]
        if not each:
            raise QuintainError(f"The victim has no class '{name}'. {suggest(name, classes)} {_WAY_OUT}")
        if len(each) > 1:
            options = " or ".join(f"'{classes[index]}'" for index in each[:4])
            raise QuintainError(f"The class '{name}' may be the victim's {options}. Name it in full.")
    relabel = tuple(each[0] if each else -1 for each in found)
    return None if relabel == tuple(range(len(relabel))) else relabel


def classes_to_learn(reader: Reader) -> tuple[str, ...] | None:
    """The outputs of a victim that is trained on this source."""
    if not reader.classes or reader.numbered:
        return reader.classes
    numbers = _numbers(reader.classes)
    if numbers and max(numbers) < 2 * len(numbers) + 10:  # Labels, rather than years or part numbers.
        return tuple(map(str, range(max(numbers) + 1)))
    return _distinct(reader.classes)


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    spellings: dict[str, str] = {}
    for name in names:
        if spellings.setdefault(plain(name), name) != name:
            raise QuintainError(
                f"'{spellings[plain(name)]}' and '{name}' may be one class. "
                "Spell them alike, or list both under `data.classes`."
            )
    return names


def implied_classes(reader: Reader, outputs: int) -> tuple[str, ...]:
    """The outputs of a victim that does not name them, from a source that has only names, if there is one reading."""
    names = _distinct(reader.classes or ())
    numbers = _numbers(names)
    if len(names) == outputs:
        if numbers != sorted(numbers):
            raise QuintainError(
                "The classes are named by numbers, which the victim may have in numerical order or, as "
                f"ImageFolder sorts them, in the order {', '.join(names[:4])}, …. {_WAY_OUT}"
            )
        return names
    if numbers and max(numbers) < outputs:
        return tuple(map(str, range(outputs)))
    if len(names) == 1:
        raise QuintainError(
            f"The only class in the data is '{names[0]}', and the victim has {outputs} outputs. If that is no class, "
            f"give the folder that holds a folder for each class, or a table of labels. Otherwise: {_WAY_OUT}"
        )
    raise QuintainError(
        f"The data names {len(names)} classes and the victim has {outputs} outputs, so which is which is unknown. "
        + _WAY_OUT
    )


def beyond_outputs(labels: Array, outputs: int) -> str:
    """What to say of labels that a victim has no outputs for."""
    problem = f"has the label {labels.max()}, but the victim has only {outputs} classes."
    if labels.min() > 0 and labels.max() == outputs:
        return f"{problem} If the labels count from 1, give the source as `{{path: …, first_label: 1}}`."
    return problem


def read_class_names(path: Path) -> tuple[str, ...]:
    """From a line for each class, numbered or not, or from JSON: a list, or a mapping between numbers and names."""
    text = delimited.read_text(path, way_out="Save it as UTF-8.")
    if path.suffix.lower() == ".json":
        try:
            listed = json.loads(text)
            items = listed.items() if isinstance(listed, dict) else enumerate(listed)
            pairs = [(b, a) if isinstance(b, int) and isinstance(a, str) else (int(a), b) for a, b in items]
        except (ValueError, TypeError) as error:
            raise QuintainError(f"{path.name} should hold a list of classes, or their numbers and names.") from error
        names = {number: " ".join(map(str, name)) if isinstance(name, list) else str(name) for number, name in pairs}
    else:
        lines = list(filter(None, map(str.strip, text.splitlines())))
        names = {int(match[1]): match[2] for line in lines if (match := _NUMBERED.fullmatch(line))}
        if len(names) < len(lines) or not _counts(names):
            return tuple(lines)
    if not _counts(names):
        raise QuintainError(f"{path.name} should number its classes from 0 or 1, without gaps.")
    return tuple(names[number] for number in sorted(names))


def _counts(numbers: Collection[int]) -> bool:
    return sorted(numbers) in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))


def _numbers(names: Sequence[str]) -> list[int]:
    return list(map(int, names)) if all(name.isdecimal() for name in names) else []
