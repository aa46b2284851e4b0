"""Shipping some of a folder's files: many to an artifact, and none that an earlier submission has shipped."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from quintain.core.errors import QuintainError
from quintain.jobs.planning.input_cache import InputCache
from quintain.jobs.planning.known_files import KnownFiles
from quintain.jobs.planning.origins import Directory, Origin, Version
from quintain.jobs.planning.pack_index import PackIndex

_PACK_BYTES = 2**23
_WORTH_FETCHING = 0.25
"""A node fetches a pack whole, so an earlier one is used again only if this share of it is wanted."""


def digests(origin: Origin, names: Sequence[str], known: KnownFiles) -> dict[str, tuple[Version, str]]:
    """Each file's version and digest. Only those that have changed are read."""
    versions = {name: origin.version(name) for name in names}
    found = {name: known.digest(name, version) or "" for name, version in versions.items()}
    unknown = [name for name in names if not found[name]]
    with ThreadPoolExecutor(16) as threads:
        for name, digest in zip(unknown, threads.map(origin.digest, unknown), strict=True):
            found[name] = digest
            known.note(name, versions[name], digest)
    return {name: (versions[name], found[name]) for name in names}


def ship_rows(index: PackIndex, rows: Sequence[int], origin: Origin, known: KnownFiles, inputs: InputCache) -> None:
    """Enter some files in the index. Those that are near each other in `rows` share a pack."""
    versions = {row: origin.version(index.names[row]) for row in rows}
    if (changed := next((row for row in rows if versions[row].size != index.sizes[row]), None)) is not None:
        raise QuintainError(f"{origin.path(index.names[changed])} has changed since its folder was submitted.")
    if origin.in_place:
        found = digests(origin, [index.names[row] for row in rows], known)
        index.place(None, [(row, found[index.names[row]][1], 0) for row in rows])
    else:
        assert isinstance(origin, Directory)
        left = _use_earlier_packs(index, versions, known, inputs)
        with ThreadPoolExecutor(8) as threads:
            for pack, files in threads.map(lambda some: _pack(index, some, origin, inputs), _batches(index, left)):
                index.place(pack, files)
                known.stored[pack] = [(digest, versions[row].size) for row, digest, _ in files]
                for row, digest, _ in files:
                    known.note(index.names[row], versions[row], digest)


def _use_earlier_packs(
    index: PackIndex, versions: dict[int, Version], known: KnownFiles, inputs: InputCache
) -> list[int]:
    """Returns the rows that none of them holds."""
    wanted: dict[str | None, list[int]] = {}
    for row, version in versions.items():
        wanted.setdefault(known.digest(index.names[row], version), []).append(row)
    for pack, files in reversed(list(known.stored.items())):
        offsets = itertools.accumulate((size for _, size in files), initial=0)
        held = {digest: (at, size) for (digest, size), at in zip(files, offsets, strict=False) if digest in wanted}
        if not held or sum(size for _, size in held.values()) < _WORTH_FETCHING * sum(size for _, size in files):
            continue
        if inputs.artifacts.keep(pack):
            index.place(pack, [(row, digest, at) for digest, (at, _) in held.items() for row in wanted.pop(digest)])
        else:
            del known.stored[pack]
    left = {row for rows in wanted.values() for row in rows}
    return [row for row in versions if row in left]


def _batches(index: PackIndex, rows: list[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    total = 0
    for row, size in zip(rows, index.sizes[rows].tolist(), strict=True):
        if batch and total + size > _PACK_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(row)
        total += size
    yield from [batch] if batch else []


def _pack(
    index: PackIndex, rows: list[int], origin: Directory, inputs: InputCache
) -> tuple[str, list[tuple[int, str, int]]]:
    contents = [origin.read(index.names[row]) for row in rows]
    files, offset = [], 0
    for row, content in zip(rows, contents, strict=True):
        if len(content) != index.sizes[row]:
            raise QuintainError(f"{origin.path(index.names[row])} changed while it was being shipped.")
        files.append((row, hashlib.sha256(content).hexdigest(), offset))
        offset += len(content)
    return inputs.put_pack(b"".join(contents), origin.root), files
