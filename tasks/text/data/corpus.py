"""A campaign's documents: read, labelled and split into parts that share no text."""

import codecs
import functools
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from quintain.core.campaign import Part, share_of
from quintain.core.errors import QuintainError, suggest
from quintain.core.files import Fetcher, Files
from quintain.core.spec import Number, Spec
from quintain.tasks.text import tables
from quintain.tasks.text.data.annotations import causal_spans, clause_pairs, ecpe_documents
from quintain.tasks.text.tasks import CLAUSE_END, LabelledText, TaskName

PartName = Literal["train", "validation", "test"]
PARTS: tuple[PartName, ...] = ("train", "validation", "test")
MAX_CHARACTERS = 20_000
MAX_CLAUSES = 300
MAX_CLASSES = 1000


def _label(value: Any) -> str:
    """One spelling for a label that spreadsheets write as 1, 1.0 or 1E+00, and people as Good or good."""
    text = tables.key("" if value is None else value)
    if re.fullmatch(r"[+-]?\d{1,15}([.,]\d*)?(e[+-]?\d\d?)?", text):
        number = float(text.replace(",", "."))
        return str(int(number)) if number.is_integer() else text
    return text


class Source(Spec):
    """Where the documents are, and how to read them."""

    path: Files | None = None
    """One file or folder to divide by `split`. Or give the parts as `train`, `validation` and `test`."""
    train: Files | None = None
    validation: Files | None = None
    test: Files | None = None
    split: tuple[Number, Number, Number] = (0.7, 0.1, 0.2)
    """The shares of `path` for training, validation and testing."""
    sample: int | None = Field(None, ge=1)
    """Use a seeded draw of this many of the texts in `path`."""
    text: str = "text"
    """The column of texts."""
    label: str = "label"
    """The column of labels, for sentiment."""
    classes: tuple[Annotated[str, BeforeValidator(_label)], ...] | None = Field(None, min_length=2)
    """The labels in the order of the victim's outputs. By default they are sorted."""
    longest: int | None = Field(None, ge=1, le=MAX_CHARACTERS)
    """Leave out texts of more characters than this."""
    encoding: str = "utf-8"

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"unknown encoding '{name}'. Try utf-8, gb18030, big5 or utf-16.") from None
        return codecs.lookup(name).name

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.path) == bool(self.test) or (self.path and (self.train or self.validation)):
            raise ValueError("give either `path`, or `test` with any `train` and `validation`.")
        if min(self.split) < 0 or abs(sum(self.split) - 1) > 1e-6:
            raise ValueError("`split` should be three shares that add up to 1.")
        if self.sample and not self.path:
            raise ValueError("`sample` goes with `path`.")
        return self


@dataclass(frozen=True)
class Contents:
    parts: dict[PartName, dict[int, LabelledText]]
    """Each part's documents by row, in a seeded order."""
    classes: tuple[str, ...]
    skipped: Counter[str]
    """How many records were left out, by reason."""

    @property
    def training_texts(self) -> list[str]:
        return [document.text for document in self.parts["train"].values()]


class Corpus(Spec):
    source: Source
    task: TaskName
    seed: int

    def read(self, fetcher: Fetcher) -> Contents:
        source = self.source
        files = (source.path, source.train, source.validation, source.test)
        return _read(self, *(each and fetcher.fetch(each) for each in files))


class TextData(Source):
    """A campaign's `data`."""

    limit: int | None = Field(None, ge=1)
    """Attack this many test texts, the first of a seeded order."""
    part: Part = "all"
    """`validation` attacks the validation texts, or every other test text where there are none."""

    def corpus(self, task: TaskName, seed: int) -> Corpus:
        return Corpus(source=Source(**{key: getattr(self, key) for key in Source.model_fields}), task=task, seed=seed)

    def attacked(self, contents: Contents) -> tuple[PartName, list[int]]:
        """The part to attack, and the rows of it."""
        part: PartName = "validation" if self.part == "validation" and contents.parts["validation"] else "test"
        rows = list(contents.parts[part])
        rows = rows if contents.parts["validation"] else list(share_of(rows, self.part))
        if not rows:
            causes = [f"In {count:,} records {reason}." for reason, count in contents.skipped.items()]
            if "the text is empty" in contents.skipped:
                causes.append(f"Is '{self.text}' the right column?")
            if self.path and any(contents.parts.values()):
                causes.append("Give the test part a larger share in `split`.")
            raise QuintainError(f"has no texts to attack. {' '.join(causes) or 'The file has no records.'}")
        return part, rows[: self.limit]


_Entry = tuple[int, str, Any]
"""A row, its text, and its label or gold answer."""


@functools.lru_cache(maxsize=4)
def _read(corpus: Corpus, whole: Path | None, *paths: Path | None) -> Contents:
    source, skipped = corpus.source, Counter[str]()

    def entries(path: Path | None) -> list[_Entry]:
        def place(entry: _Entry) -> bytes:
            return hashlib.blake2b(f"{corpus.seed} {entry[1]}".encode(), digest_size=8).digest()

        return sorted(_entries(corpus, path, skipped), key=place) if path else []

    if whole:
        # Copies of a text stay together, so that none is both learnt and attacked.
        groups = [list(group) for _, group in itertools.groupby(entries(whole), lambda entry: entry[1])]
        labelled = [entry for group in groups for entry in group]
        groups = groups[: source.sample]
        ends = [round(share * len(groups)) for share in itertools.accumulate(source.split, initial=0.0)]
        parts = [[entry for group in groups[a:b] for entry in group] for a, b in itertools.pairwise(ends)]
    else:
        parts = [entries(path) for path in paths]
        labelled = [entry for part in parts for entry in part]
    classes = _classes({gold for *_, gold in labelled}, source) if corpus.task == "sentiment" else ()
    answers: dict[Any, Any] = {name: frozenset({(index,)}) for index, name in enumerate(classes)}
    documents = [
        {row: LabelledText(row, text, answers[gold] if classes else gold) for row, text, gold in part} for part in parts
    ]
    return Contents(dict(zip(PARTS, documents, strict=True)), classes, skipped)


def _entries(corpus: Corpus, path: Path, skipped: Counter[str]) -> Iterator[_Entry]:
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    longest = corpus.source.longest
    for row, (place, text, gold) in enumerate(each for file in files for each in _annotated(corpus, file)):
        if not text.strip():
            skipped["the text is empty"] += 1
        elif longest and len(text) > longest:
            skipped["the text is longer than `longest`"] += 1
        elif len(text) > MAX_CHARACTERS:
            raise QuintainError(f"{place} has over {MAX_CHARACTERS:,} characters. Set `longest` to leave such out.")
        elif corpus.task == "emotion-cause" and text.count(CLAUSE_END) >= MAX_CLAUSES:
            raise QuintainError(f"{place} has over {MAX_CLAUSES} clauses. Set `longest` to leave such out.")
        elif re.search("[\ud800-\udfff]", text):
            raise QuintainError(f"{place} holds half of a surrogate pair, which is no character.")
        elif gold is None:
            skipped["a cause or effect is not in the text"] += 1
        else:
            yield row, text, gold


def _annotated(corpus: Corpus, file: Path) -> Iterator[tuple[str, str, Any]]:
    source = corpus.source
    if corpus.task == "emotion-cause" and file.suffix.lower() not in tables.SUFFIXES:
        yield from ecpe_documents(file.name, tables.read_text(file, source.encoding))
        return
    for place, record in tables.records(file, source.encoding, source.text, source.label):
        value = _cell(place, record, source.text)
        if corpus.task == "emotion-cause":
            yield place, *clause_pairs(place, value, _cell(place, record, "pairs"))
            continue
        if isinstance(value, list | dict | bytes):
            raise QuintainError(f"{place}: '{source.text}' should be text, not {type(value).__name__}.")
        text = "" if value is None else str(value)
        if corpus.task == "sentiment":
            label = _label(_cell(place, record, source.label))
            if text.strip() and not label:
                raise QuintainError(f"{place} has no label.")
            yield place, text, label
            continue
        try:
            yield place, text, causal_spans(text, record) if text.strip() else None
        except QuintainError as error:
            raise QuintainError(f"{place}: {error}.") from error


def _cell(place: str, record: dict[str, Any], column: str) -> Any:
    if tables.key(column) not in record:
        raise QuintainError(f"{place} has no '{column}'. {suggest(column, filter(None, record))}")
    return record[tables.key(column)]


def _classes(labels: set[str], source: Source) -> tuple[str, ...]:
    if source.classes:
        if unknown := sorted(labels - set(source.classes)):
            raise QuintainError(f"has the label '{unknown[0]}', which `classes` does not list.")
        return source.classes
    if len(labels) > MAX_CLASSES:
        raise QuintainError(f"has over {MAX_CLASSES:,} different labels. Is '{source.label}' the right column?")
    if labels <= {"0", "1"}:
        return "0", "1"
    numbers = {label for label in labels if re.fullmatch(r"-?\d+", label)}
    if numbers and numbers != labels:
        raise QuintainError(f"has the label '{min(labels - numbers)}' among numbers. Mend it, or list `classes`.")
    return tuple(sorted(labels, key=int) if numbers else sorted(labels))
