"""Carrying a user's files to workers that do not share their disk, through the artifact store.

An input's manifest names the files that are shipped whole. The images of a folder are only listed at first, and are
shipped as planning asks for them.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from quintain.core import listing
from quintain.core.errors import QuintainError
from quintain.core.files import ImageFiles, Photos, digest, request_for
from quintain.core.onnx_files import OnnxFile, external_data
from quintain.core.plan import Shipped, WantedImages
from quintain.core.usercode.snapshot import Snapshot
from quintain.jobs.planning import origins, packing
from quintain.jobs.planning.input_cache import InputCache
from quintain.jobs.planning.origins import Directory, Origin, Sizes
from quintain.jobs.planning.pack_index import PackIndex

_DOCUMENTS = re.compile(
    r"(?i)(.*/)?((readme|licen[cs]e|copying|changelog)(\.(txt|rst))?|.*\.md|thumbs\.db|desktop\.ini)"
)
_IMAGE_ROLES = (ImageFiles.role, Photos.role)
_ARCHIVES = (".parquet", ".npz")
_MANY_FILES, _SMALL_FILE = 64, 2**20
_TELLING_FILES = 16
"""How many listed files enter a manifest by their contents. Two sets of bitmaps may agree in every name and size."""


def ship(request: str, folder: Path, inputs: InputCache) -> dict[str, str]:
    """Store the files of a `role:path` request. Returns the fields of a `Files`, or an `error`."""
    role, _, pattern = request.partition(":")
    try:
        with _reporting(pattern, inputs):
            if role == "code":
                return _ship_code(origins.local_path(pattern, folder), inputs)
            return _ship_data(role, *origins.find(pattern, folder), inputs)
    except QuintainError as error:
        return {"error": str(error)}


def ship_images(wanted: Sequence[WantedImages], files: Shipped, inputs: InputCache) -> None:
    """Ship listed images. In `files`, their folders then have them."""
    for each in wanted:
        had = each.files
        index, origin = PackIndex.load(had.packed, inputs.artifacts), inputs.origin(had.origin)
        try:
            with _reporting(had.origin, inputs):
                packing.ship_rows(index, each.rows, origin, known := inputs.known(had.origin), inputs)
                known.save()
        except QuintainError as error:
            raise QuintainError(f"It reads images of {had.origin} that are not stored yet, but {error}") from error
        stored = {"manifest": had.manifest, "origin": had.origin, "packed": had.packed}
        requests = [request for request, other in files.items() if stored.items() <= other.items()]
        stored |= {"packed": index.store(inputs.artifacts), "selection": index.selection()}
        stored["key"] = digest([had.manifest, index.digest()])
        files.update(dict.fromkeys(requests or [request_for(had.packed)], stored))


@contextlib.contextmanager
def _reporting(path: str, inputs: InputCache) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        file, cause = error.filename or path, error.strerror or error
        act = f"read {file}" if origins.is_url(path) else f"copy {file} to {inputs.artifacts.shown}"
        raise QuintainError(f"cannot {act}: {cause}") from error


def _ship_code(path: Path, inputs: InputCache) -> dict[str, str]:
    """With what its text names, and what steps have used before. Planning then adds what it sees it use."""
    if not path.is_file():
        raise QuintainError(f"there is no file {path}")
    snapshot = Snapshot.of(path, inputs.put_file)
    for access, subject in inputs.remembered(snapshot.main):
        snapshot.observe(access, subject, inputs.put_file)
    return {"manifest": inputs.put(snapshot.manifest()), "origin": snapshot.origin, "key": snapshot.key()}


def _ship_data(role: str, origin: Origin, main: str, sizes: Sizes, inputs: InputCache) -> dict[str, str]:
    inputs.origins[origin.url] = origin
    whole, listed = _divided(role, origin, main, sizes)
    known, versions = inputs.known(origin.url), {}
    if origin.in_place:
        found = packing.digests(origin, whole, known)
        names = {name: each for name, (_, each) in found.items()}
        versions = {name: list(version) for name, (version, _) in found.items() if known.is_settled(version)}
    else:
        with ThreadPoolExecutor(8) as threads:
            names = dict(zip(whole, threads.map(inputs.put_file, map(Path, map(origin.path, whole))), strict=True))
    manifest: dict[str, object] = {"main": main, "files": dict(names)}
    stored = {"origin": origin.url}
    if listed or origin.in_place:
        index = PackIndex.of(listed, inputs.artifacts)
        index.versions = versions
        if listed and role in _IMAGE_ROLES:
            there = [name for name in index.names if listed[name] >= 0]
            telling = packing.digests(origin, there[:: -(-len(there) // _TELLING_FILES) or 1], known)
            manifest["listed"] = digest([index.names, index.sizes.tolist(), [each for _, each in telling.values()]])
        elif listed:
            packing.ship_rows(index, range(len(listed)), origin, known, inputs)
            names |= index.digests()
            manifest["listed"] = digest(names)
        known.save()
        stored["packed"] = index.store(inputs.artifacts)
    if main:  # Of a single file's name, only the suffix tells a reader anything.
        key = digest([Path(main).suffix.lower(), names.pop(main), names])
    else:
        key = digest({name: each for name, each in names.items() if _is_read(role, name)})
    return stored | {"manifest": inputs.put(json.dumps(manifest, sort_keys=True).encode()), "key": key}


def _divided(role: str, origin: Origin, main: str, sizes: Sizes) -> tuple[list[str], Sizes]:
    """The files to ship whole, and those to list. No reader takes any others."""
    if role == ImageFiles.role and main.lower().endswith(listing.TABLES):
        if isinstance(origin, Directory):
            named = listing.beside(Path(origin.path(main)))
            return [main], {name: origins.size_of(origin.path(name)) for name in named}
        return [main], {name: size for name, size in origin.sizes().items() if listing.is_image(name)}
    if main and role == OnnxFile.role and isinstance(origin, Directory):
        return [main, *external_data(Path(origin.path(main)))], {}
    if role in _IMAGE_ROLES:
        images = {} if main else {name: size for name, size in sizes.items() if listing.is_image(name)}
        if not images:
            return list(sizes), {}
        if role == Photos.role:
            return [name for name in sizes if name.lower().endswith(".parquet")], images
        read = listing.TABLES + (() if listing.in_several_folders(images) else _ARCHIVES)
        return [name for name in sizes if name.lower().endswith(read) and not _DOCUMENTS.fullmatch(name)], images
    small = {name: size for name, size in sizes.items() if size < _SMALL_FILE}
    if origin.in_place or len(small) <= _MANY_FILES:
        return list(sizes), {}
    return [name for name in sizes if name not in small], small


def _is_read(role: str, name: str) -> bool:
    """Whether a file of a folder is in its key. Listed images, and a table that labels them, are keyed by each step."""
    return name.lower().endswith(_ARCHIVES) if role in _IMAGE_ROLES else not _DOCUMENTS.fullmatch(name)
