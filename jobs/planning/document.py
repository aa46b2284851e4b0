"""Reading a campaign file, and overriding its keys."""

import datetime
import decimal
import math
import numbers
import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer, ComposerError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode

from quintain.core.errors import QuintainError, suggest
from quintain.core.work import Json

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 * MAX_BYTES
MAX_DEPTH = 32
_ODD_SPACE = "\u00a0|\u2002|\u2003|\u2007|\u2009|\u202f|\u3000".encode()

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class JobFile:
    """A campaign file or a search file."""

    content: Json
    origin: str
    """What errors call it."""
    folder: Path
    """What its paths are relative to."""

    @classmethod
    def load(cls, source: Source, overrides: Mapping[str, Any] | None = None) -> "JobFile":
        """From a file, or from a mapping whose paths are relative to the working directory."""
        if isinstance(source, Mapping):
            content, origin, folder, name = source, "campaign", Path.cwd(), "campaign"
        else:
            path = Path(source).expanduser()
            try:
                if path.stat().st_size > MAX_BYTES:
                    raise QuintainError(f"{path} is larger than a campaign file may be ({MAX_BYTES:,} bytes).")
                content = read_yaml(path.read_bytes(), str(path))
            except OSError as error:
                raise QuintainError(f"Cannot read {path}: {error.strerror}.") from error
            origin, folder, name = str(path), path.absolute().parent, path.stem
        if not isinstance(content, Mapping):
            raise QuintainError(f"{origin} should hold keys such as `family`, `data` and `victims`.")
        plain = overridden({"name": name, **content}, overrides or {}, origin)
        if isinstance(plain["name"], int | float):
            plain["name"] = str(plain["name"])
        return cls(plain, origin, folder)

    @property
    def is_search(self) -> bool:
        return "space" in self.content and "family" not in self.content


def overridden(content: Mapping[str, Any], overrides: Mapping[str, Any], origin: str = "campaign") -> Json:
    """A copy in plain JSON, with dotted keys set."""
    plain: Json = _plain(content, origin, _Room())
    for key, value in overrides.items():
        _override(plain, key.split("."), _plain(value, key, _Room()), key)
    return plain


def write_yaml(content: Json, path: Path | TextIO) -> None:
    yaml = YAML(typ="safe", pure=True)
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(content, path)


def read_yaml(text: bytes | str, origin: str) -> Any:
    values = 0
    sizes: dict[int, int] = {}

    class Counting(Composer):
        """Counts values as they are read, and an alias as all that it stands for, before anything is expanded."""

        def compose_node(self, parent: Any, index: Any) -> Any:
            nonlocal values
            is_key, before = index is None and isinstance(parent, MappingNode), values
            values += not is_key
            node = super().compose_node(parent, index)
            if is_key and not isinstance(node, ScalarNode):
                raise ComposerError(problem="a key is a list or a mapping", problem_mark=node.start_mark)
            values = before + sizes.setdefault(id(node), values - before)
            if values > MAX_VALUES:
                raise _too_much(origin)
            return node

    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = Counting
    try:
        return yaml.load(data := _with_plain_spaces(text.encode() if isinstance(text, str) else text))
    except RecursionError:
        raise _too_much(origin) from None
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        problem = f"{origin}{place} is not valid YAML: {getattr(error, 'problem', None) or error}"
        raise QuintainError(problem + (_lookalike(data, mark.line) if mark else "")) from error


def _with_plain_spaces(data: bytes) -> bytes:
    """Web pages and input methods give other spaces than YAML's. Those in quotes or inside a value stay."""

    def mend(match: re.Match[bytes]) -> bytes:
        return re.sub(_ODD_SPACE, b" ", match[0]) if match[1] else match[0]

    space = b"(?: |%b)" % _ODD_SPACE
    quoted = rb"""(?<!\w)(?:"[^"\n]*"|'[^'\n]*')"""
    between = rb"^(?:%b|-)+|[:,\[{]%b+|%b++(?=[#\]}\r]|$)" % (space, space, space)
    return re.sub(b"(?m)%b|(%b)|%b+" % (quoted, between, space), mend, data)


def _lookalike(data: bytes, line: int) -> str:
    """Names a character, on the line or the one before it, that may have been typed for one of YAML's."""
    for number, text in enumerate(data.decode(errors="replace").split("\n")[: line + 1], 1):
        if number >= line and (found := re.search("[：，“”‘’–—\u200b\t]", text)):
            name = unicodedata.name(found[0], "tab").lower()
            return f". Line {number} has the character {found[0]!r} ({name}), which is not YAML's."
    return ""


def _too_much(origin: str) -> QuintainError:
    return QuintainError(f"{origin} has more than {MAX_VALUES:,} values, or more than {MAX_DEPTH} levels.")


@dataclass
class _Room:
    values: int = field(default_factory=lambda: MAX_VALUES)
    characters: int = MAX_CHARACTERS


def _text(text: str, origin: str, room: _Room) -> str:
    room.characters -= len(text)
    if room.characters < 0:
        raise QuintainError(f"{origin} has more than {MAX_CHARACTERS:,} characters once its aliases are written out.")
    if found := re.search("[\0\ud800-\udfff]", text):  # No path can hold a NUL, and PostgreSQL can read neither.
        raise QuintainError(f"{origin} has the character {found[0]!a} in {text[:80]!a}, which cannot be stored.")
    return text


def _plain(value: Any, origin: str, room: _Room, depth: int = 0) -> Any:
    """A copy made of JSON's types. YAML's aliases can make a small file vast, so the values are counted."""
    room.values -= 1
    if room.values < 0 or depth > MAX_DEPTH:
        raise _too_much(origin)
    if isinstance(value, Mapping):
        return {_text(str(key), origin, room): _plain(item, origin, room, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, origin, room, depth + 1) for item in value]
    if getattr(value, "ndim", None) == 0:  # One number, from NumPy or torch.
        value = value.item()
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if not isinstance(value, str | os.PathLike | numbers.Real | decimal.Decimal | datetime.date):
        raise QuintainError(
            f"{origin} holds a {type(value).__name__}, but takes only numbers, text, paths, lists and mappings. "
            "For a model or images in memory, use `quintain.evaluate`."
        )
    return _text(str(value), origin, room)


def _override(node: Any, path: list[str], value: Any, key: str) -> Any:
    """Set a dotted key. In a list, a step of the path is an entry's label, name or position."""
    if not path:
        return value
    step, *rest = path
    if isinstance(node, list):
        titles = [entry.get("label", entry.get("name")) if isinstance(entry, dict) else entry for entry in node]
        found = [index for index, title in enumerate(titles) if step in (title, str(index))]
        if not found:
            raise QuintainError(f"Cannot set {key}: no entry is called '{step}'. {suggest(step, map(str, titles))}")
        for index in found:
            node[index] = _override(node[index], rest, value, key)
        return node
    node = node if isinstance(node, dict) else {"name": node} if isinstance(node, str) else {}
    node[step] = _override(node.get(step), rest, value, key)
    return node
