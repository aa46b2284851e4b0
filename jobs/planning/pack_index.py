"""The record of a folder whose files are shipped in packs, or read in place: which there are, and where each lies.

A pack is an artifact that holds files end to end.
"""

import bisect
import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from quintain.core.steps import Array
from quintain.db.artifacts import Artifacts
from quintain.jobs.planning.origins import Sizes

UNSHIPPED, IN_PLACE = 0, -1

_ENTRY = np.dtype([("digest", "V32"), ("pack", "<i4"), ("offset", "<i8")])


@dataclass
class PackIndex:
    names: list[str]
    """In order. A file's place among them is its row."""
    sizes: Array
    entries: Array
    """For each, its digest, its offset, and its `pack`: a place in `packs` from 1, `UNSHIPPED` or `IN_PLACE`."""
    listing: str
    """The artifact of the names and sizes."""
    packs: list[str] = dataclasses.field(default_factory=list)
    versions: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    """Of the manifest's own files, if they are read in place, so that a node need not hash them."""

    @classmethod
    def of(cls, sizes: Sizes, artifacts: Artifacts) -> "PackIndex":
        names = sorted(sizes)
        lengths = np.array([sizes[name] for name in names], np.int64)
        listing = artifacts.put(pa.table({"name": pa.array(map(os.fsencode, names), pa.binary()), "size": lengths}))
        return cls(names, lengths, np.zeros(len(names), _ENTRY), listing)

    @classmethod
    def load(cls, packed: str, artifacts: Artifacts) -> "PackIndex":
        head = json.loads(artifacts.data(packed))
        listing = artifacts.table(head["listing"])
        entries = pa.decompress(artifacts.data(head.pop("entries")), len(listing) * _ENTRY.itemsize, "zstd")
        names = list(map(os.fsdecode, listing["name"].to_pylist()))
        return cls(names, listing["size"].to_numpy(), np.frombuffer(entries, _ENTRY).copy(), **head)

    def store(self, artifacts: Artifacts) -> str:
        """The packs are put in order, so that the same shipment is the same artifact however it came about."""
        packs = sorted(self.packs)
        numbers = {pack: number for number, pack in enumerate(packs, 1)}
        self.entries["pack"] = np.array([UNSHIPPED, *map(numbers.get, self.packs), IN_PLACE])[self.entries["pack"]]
        self.packs = packs
        entries = artifacts.put(pa.compress(self.entries.tobytes(), "zstd", asbytes=True))
        head = {"listing": self.listing, "entries": entries, "packs": self.packs, "versions": self.versions}
        return artifacts.put(json.dumps(head).encode())

    def rows(self, names: Sequence[str]) -> Array:
        return np.array([bisect.bisect_left(self.names, name) for name in names], np.int64)

    def unshipped(self, rows: Array) -> list[int]:
        return list(rows[self.entries["pack"][rows] == UNSHIPPED].tolist())

    def digest(self, rows: Array | slice = slice(None)) -> str:
        """Of the files' contents."""
        return hashlib.sha256(self.entries["digest"][rows].tobytes()).hexdigest()

    def selection(self) -> str:
        """A digest of which files are shipped."""
        return hashlib.sha256((self.entries["pack"] != UNSHIPPED).tobytes()).hexdigest()[:16]

    def digests(self) -> dict[str, str]:
        """By name. That of a file that is not shipped is empty."""
        entries = zip(self.names, self.entries.tolist(), strict=True)
        return {name: "" if pack == UNSHIPPED else digest.hex() for name, (digest, pack, _) in entries}

    def place(self, pack: str | None, files: Sequence[tuple[int, str, int]]) -> None:
        """Record the row, the digest and the offset of files in one pack or, with none, at their origin."""
        if pack and pack not in self.packs:
            self.packs.append(pack)
        number = self.packs.index(pack) + 1 if pack else IN_PLACE
        for row, digest, offset in files:
            self.entries[row] = bytes.fromhex(digest), number, offset
