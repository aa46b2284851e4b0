"""The `data` section of a stego campaign, and the steps that lead from its files to features."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, field_validator

from quintain.core import seeds
from quintain.core.campaign import Part, Planner
from quintain.core.errors import SettingError, blame
from quintain.core.files import Photos
from quintain.core.spec import Number, Spec
from quintain.core.steps import Needs, Ref
from quintain.tasks.images.data.decoding import decode, size_of
from quintain.tasks.images.data.unlabelled import ImageSource, open_source
from quintain.tasks.stego.embedder import Embed, Embedder
from quintain.tasks.stego.extractor import Extract, Extractor
from quintain.tasks.stego.planes import SMALLEST_SIDE, Domain
from quintain.tasks.stego.shards import Decode, ImageShard, source_numbers

_SURVEYED = 8
_SHARD_PIXELS, _SHARD_FILES = 2**22, 256
_PARTS = {"train": [0], "validation": [1], "test": [2], "held-out": [1, 2]}

_Fraction = Annotated[Number, Field(ge=0, le=1)]


@dataclass(frozen=True)
class ImageSet:
    """Some images, in shards. Its methods add the steps that work on them."""

    planner: Planner
    title: str
    shards: tuple[Ref, ...]
    files: int
    pixels: float
    """About how many each shard has."""

    @staticmethod
    def of(planner: Planner, title: str, source: ImageSource, rows: Sequence[int], step: Decode) -> "ImageSet":
        source.only(step.files, rows)  # Planning stops to have them shipped, so it asks for all of them at once.
        surveyed = source.read(sorted({rows[i * len(rows) // _SURVEYED] for i in range(_SURVEYED)}))
        pixels = np.mean([np.prod(size_of(decode(io.BytesIO(file), name))) for file, name in surveyed])
        size = int(np.clip(_SHARD_PIXELS // pixels, 1, _SHARD_FILES))
        cuts = (tuple(rows[start : start + size]) for start in range(0, len(rows), size))
        steps = (step.replace(rows=cut, files=source.only(step.files, cut)) for cut in cuts)
        shards = [planner.add(each, f"decode {title}") for each in steps]
        return ImageSet(planner, title, tuple(shards), len(rows), float(pixels * len(rows) / len(shards)))

    @property
    def covers(self) -> tuple[ImageShard, ...]:
        return tuple(ImageShard(covers=shard) for shard in self.shards)

    def stegos(
        self, embedder: Embedder, payloads: Sequence[float], seed: int, where_possible: bool = False
    ) -> dict[float, tuple[ImageShard, ...]]:
        payloads = sorted(set(payloads) - {0})
        needs = Needs(seconds=self.pixels / 1e6 * (embedder.seconds + 0.03 * len(payloads)))
        found: dict[float, tuple[ImageShard, ...]] = dict.fromkeys(payloads, ())
        for shard in self.shards if payloads else ():
            step = Embed(
                covers=shard, embedder=embedder, payloads=tuple(payloads), seed=seed, where_possible=where_possible
            )
            changes = self.planner.add(step, f"{embedder.title} in {self.title}", needs)
            for payload in payloads:
                found[payload] += (ImageShard(covers=shard, changes=changes, payload=payload),)
        return found

    def features(self, extractor: Extractor, shards: Sequence[ImageShard]) -> tuple[Ref, ...]:
        title, needs = f"{extractor.title} of {self.title}", extractor.needs(self.pixels)
        return tuple(self.planner.add(Extract(shard=shard, extractor=extractor), title, needs) for shard in shards)


class CoverData(Spec):
    covers: Photos
    """A folder or glob of PGM, PNG or JPEG files, or of Parquet files that hold them. Sizes may differ."""
    image: str | None = None
    """The Parquet column of images, if its name is not a usual one."""
    photo: str | None = None
    """The Parquet column that rows cut from one photograph share; by default `photo`, if there is one."""
    source: str | None = None
    """The Parquet column that names each cover's camera or editor, or `folder`. A user then has one source."""
    limit: int | None = Field(None, ge=1)
    """Use only the first files or rows."""
    tile: int | None = Field(None, ge=SMALLEST_SIDE, multiple_of=8)
    """Cut each image into squares of this side."""
    quality: int | None = Field(None, ge=1, le=100)
    """For JPEG embedders, compress every cover at this quality. By default JPEG files are kept and others get 80."""
    split: tuple[_Fraction, _Fraction, _Fraction] = (0.5, 0.15, 0.35)
    """The shares of the photographs for training, validation and test."""
    part: Part = "all"
    """`validation` draws the trials from the validation covers, and anything else from the test covers."""

    @field_validator("split")
    @classmethod
    def _add_up(cls, split: tuple[float, ...]) -> tuple[float, ...]:
        if abs(sum(split) - 1) > 1e-6:
            raise ValueError("should add up to 1")
        return split

    def rows(self, source: ImageSource, part: str, seed: int) -> list[int]:
        photo = np.unique(source.photos[: self.limit], return_inverse=True)[1]
        order = seeds.stream(seed, "split").permutation(photo.max() + 1)
        parts = np.split(order, (np.cumsum(self.split[:2]) * len(order)).round().astype(int))
        chosen = np.concatenate([parts[index] for index in _PARTS[part]])
        if len(chosen) < 2:
            problem = f"leaves {len(chosen)} of the {len(order)} photographs for {part}, and it needs at least two."
            raise SettingError("data.split", problem)
        return list(np.flatnonzero(np.isin(photo, chosen)).tolist())

    def image_set(self, planner: Planner, part: str, domain: Domain, seed: int) -> ImageSet:
        if self.quality and domain != "jpeg":
            raise SettingError("data.quality", "is for JPEG embedders, and this campaign's change pixels.")
        settings = {key: getattr(self, key) for key in ("image", "photo", "source", "quality", "tile")}
        step = Decode(files=self.covers, rows=(), domain=domain, **settings)
        with blame("data.covers"):
            source = open_source(self.covers.folder(planner), self.image, self.photo)
        with blame("data.source"):
            source_numbers(self.covers.folder(planner), self.image, self.source)
        with blame("data.covers"):
            return ImageSet.of(planner, f"{part} covers", source, self.rows(source, part, seed), step)
