"""What may stand in for a character or a word: look-alikes, homophones, variant forms and synonyms."""

import functools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, require
from quintain.core.files import Files
from quintain.core.spec import Spec
from quintain.core.steps import Context, Needs, Output, Ref, Step
from quintain.tasks.text.chinese.glyphs import Glyphs, common_characters
from quintain.tasks.text.chinese.lookalikes import LOOKALIKES
from quintain.tasks.text.chinese.meaning import Meaning
from quintain.tasks.text.chinese.synonyms import GROUPS
from quintain.tasks.text.chinese.words import is_chinese
from quintain.tasks.text.data.corpus import Corpus
from quintain.tasks.text.tables import read_text

_THESAURUS_CODE = re.compile(r"[A-Za-z]{2}\d\d[A-Za-z]\d\d([=#@])")


class LexiconFiles(Spec):
    """A campaign's `lexicon`. Each list is a UTF-8 file that replaces or adds to what fonts and libraries give."""

    font: Files | None = None
    """The font in which characters look alike. By default, a built-in list that was made from Noto Sans CJK SC."""
    lookalikes: Files | None = None
    """In place of a font: on each line a character, then those that look like it."""
    homophones: Files | None = None
    """In place of pinyin: on each line a character, then those that sound like it."""
    synonyms: Files | None = None
    """In place of the small built-in list: on each line a group of synonyms. Cilin's format is read too."""
    positive: Files | None = None
    """More words of positive polarity, for the validity rule."""
    negative: Files | None = None

    @property
    def has_substitutes(self) -> bool:
        """Whether the user lists any, which may be of another language."""
        return bool(self.lookalikes or self.homophones or self.synonyms)

    def schedule(self, planner: Planner, corpus: Corpus) -> Ref:
        glyphs = None
        if self.font and not self.lookalikes:
            needs = Needs(seconds=8, resident=True)
            glyphs = planner.add(Glyphs(font=self.font), "learn which characters look alike", needs)
        return planner.add(Compile(files=self, glyphs=glyphs, corpus=corpus), "compile the lexicon", Needs(seconds=2))


class Compile(Step, name="text.lexicon"):
    files: LexiconFiles
    glyphs: Ref | None
    corpus: Corpus

    def run(self, context: Context) -> Output:
        files, pinyin = self.files, require("pypinyin", "text")
        counts = Counter("".join(self.corpus.read(context).training_texts))
        common = common_characters()
        characters = sorted(dict.fromkeys([*common, *sorted(filter(is_chinese, counts))]), key=lambda c: -counts[c])
        readings = {each: pinyin.lazy_pinyin(each)[0] for each in characters}
        by_reading: dict[str, str] = {}
        for each, reading in readings.items():
            by_reading[reading] = by_reading.get(reading, "") + each
        homophones = {each: by_reading[reading].replace(each, "") for each, reading in readings.items()}
        built_in = {entry[0]: entry[1:] for entry in LOOKALIKES.split()}
        lookalikes = json.loads(context.data(self.glyphs, "lookalikes")) if self.glyphs else built_in
        converted = require("opencc", "text").OpenCC("s2t").convert("\n".join(common)).split("\n")
        traditional = {old: new for old, new in zip(common, converted, strict=True) if new not in common}
        twins = {unicodedata.normalize("NFC", chr(code)): chr(code) for code in reversed(range(0xF900, 0xFADA))}
        twins = {each: twin for each, twin in twins.items() if each != twin}
        groups = [group.split(",") for group in GROUPS.split()]
        tables = {
            "readings": readings,
            "homophones": _neighbours(context, files.homophones) if files.homophones else homophones,
            "lookalikes": _neighbours(context, files.lookalikes) if files.lookalikes else lookalikes,
            "traditional": traditional,
            "twins": twins,
            "polyphones": "".join(each for each in twins if len(pinyin.pinyin(each, heteronym=True)[0]) > 1),
            "groups": list(_lines(context, files.synonyms)) if files.synonyms else groups,
            "poles": [
                [word for line in _lines(context, each) for word in line] if each else []
                for each in (files.positive, files.negative)
            ],
            "counts": counts,
        }
        return {"lexicon": json.dumps(tables, ensure_ascii=False).encode()}


def _lines(context: Context, files: Files) -> Iterator[list[str]]:
    path = context.fetch(files)
    if path.is_dir():
        raise QuintainError("A lexicon is one file, not a folder.")
    for line in read_text(path, "utf-8").split("\n"):
        words = re.findall(r"[^\s,;:，；：、|\"]+", line)
        if words and (code := _THESAURUS_CODE.fullmatch(words[0])):
            words = words[1:] if code[1] == "=" else []  # Cilin's other groups are merely related.
        if words:
            yield words


def _neighbours(context: Context, files: Files) -> dict[str, str]:
    found: dict[str, str] = {}
    for first, *others in _lines(context, files):
        if len(first) == 1:
            found[first] = "".join(dict.fromkeys(found.get(first, "") + "".join(others))).replace(first, "")
    if not any(found.values()):
        raise QuintainError(f"{context.fetch(files).name} should have on each line a character, then its substitutes.")
    return found


@dataclass(eq=False)
class Lexicon:
    readings: dict[str, str]
    """Each character's commonest pinyin, without its tone."""
    homophones: dict[str, str]
    """Commonest first."""
    lookalikes: dict[str, str]
    """Nearest first."""
    traditional: dict[str, str]
    twins: dict[str, str]
    """The CJK compatibility ideograph that is drawn as each character is."""
    polyphones: str
    """The characters with a twin that have several readings."""
    groups: list[list[str]]
    poles: list[list[str]]
    counts: dict[str, int]
    """How often each character stands in the training texts."""
    _synonyms: dict[str, list[str]] = field(default_factory=dict)

    @staticmethod
    def read(context: Context, ref: Ref) -> "Lexicon":
        return _parse(context.data(ref, "lexicon"))

    @functools.cached_property
    def meaning(self) -> Meaning:
        return Meaning(*self.poles)

    @functools.cached_property
    def folding(self) -> dict[int, str]:
        """For `str.translate`: each variant's plain form, such as 不 for U+F967, 1 for １ and 没 for 沒."""
        simplified = {new: old for old, new in self.traditional.items()}
        forms = {code: simplified.get(plain, plain) for code, plain in _compatibility_forms().items()}
        return forms | {ord(new): old for new, old in simplified.items()}

    @functools.cached_property
    def _groups_of(self) -> dict[str, list[list[str]]]:
        found: dict[str, list[list[str]]] = {}
        for group in self.groups:
            for word in group:
                found.setdefault(word, []).append(group)
        return found

    def synonyms(self, word: str) -> list[str]:
        """Those whose rarest character is commonest come first."""
        if word not in self._synonyms:
            others = dict.fromkeys(each for group in self._groups_of.get(word, ()) for each in group if each != word)
            self._synonyms[word] = sorted(others, key=lambda other: -min(self.counts.get(c, 0) for c in other))
        return self._synonyms[word]

    def alike(self, old: str, new: str) -> bool:
        """Whether one character looks or sounds like another."""
        return (
            new in self.homophones.get(old, "")
            or new in self.lookalikes.get(old, "")
            or old.translate(self.folding) == new.translate(self.folding)
        )


@functools.lru_cache(maxsize=2)
def _parse(stored: bytes) -> Lexicon:
    tables: dict[str, Any] = json.loads(stored)
    return Lexicon(**tables)


@functools.cache
def _compatibility_forms() -> dict[int, str]:
    variants = (chr(code) for code in range(0x30000) if unicodedata.decomposition(chr(code)))
    forms = ((each, unicodedata.normalize("NFKC", each)) for each in variants)
    return {ord(each): plain for each, plain in forms if len(plain) == 1 and plain != each}
