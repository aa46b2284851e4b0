"""Carrying a user's files to workers that do not share their disk, through the artifact store."""

import glob
import itertools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from quintain.core import listing
from quintain.core.errors import QuintainError
from quintain.core.files import digest
from quintain.core.onnx_files import OnnxFile, external_data
from quintain.core.usercode.snapshot import Snapshot
from quintain.jobs.planning.input_cache import InputCache

_HIDDEN_FOLDERS = (".", "__")

_DOCUMENTS = re.compile(
    r"(?i)(.*/)?((readme|licen[cs]e|copying|changelog)(\.(txt|rst))?|.*\.md|thumbs\.db|desktop\.ini)"
)
_PACKED_IMAGES = (".parquet", ".npz")


def ship(request: str, folder: Path, inputs: InputCache) -> dict[str, str]:
    """Store the files of a `role:path` request. Returns the fields of a `Files`, or an `error`."""
    role, _, pattern = request.partition(":")
    path = (folder / Path(pattern).expanduser()).absolute()
    path = path.parent.resolve() / path.name if path.name != ".." else path.resolve()
    try:
        return _ship_code(path, inputs) if role == "code" else _ship_data(role, path, pattern, folder, inputs)
    except QuintainError as error:
        return {"error": str(error)}
    except OSError as error:
        cause = error.strerror or error
        return {"error": f"cannot copy {error.filename or path} to {inputs.artifacts.shown}: {cause}"}


def _ship_code(path: Path, inputs: InputCache) -> dict[str, str]:
    """With what its text names, and what steps have used before. Planning then adds what it sees it use."""
    if not path.is_file():
        raise QuintainError(f"there is no file {path}")
    snapshot = Snapshot.of(path, inputs.put_file)
    for access, subject in inputs.remembered(snapshot.main):
        snapshot.observe(access, subject, inputs.put_file)
    return {"manifest": inputs.put(snapshot.manifest()), "origin": snapshot.origin, "key": snapshot.key()}


def _ship_data(role: str, path: Path, pattern: str, folder: Path, inputs: InputCache) -> dict[str, str]:
    if path.is_file():
        root, main, files = path.parent, path.name, [path]
    else:
        root, files = (path, _visible_files(path)) if path.is_dir() else _matching(pattern, folder)
        main = ""
        if not files:
            raise QuintainError(f"no files match {path}")
    sources = {file.relative_to(root).as_posix(): file for file in files}
    if role == "images" and main.lower().endswith(listing.TABLES):
        sources |= listing.beside(path)
    elif role == OnnxFile.role:
        sources |= external_data(path)
    with ThreadPoolExecutor(8) as threads:
        names = dict(zip(sources, threads.map(inputs.put_file, sources.values()), strict=True))
    manifest = inputs.put(json.dumps({"main": main, "files": names}, sort_keys=True).encode())
    if main:  # Of a single file's name, only the suffix tells a reader anything.
        key = digest([path.suffix.lower(), names.pop(main), names])
    else:
        key = digest({name: names[name] for name in _readable(role, sources)})
    return {"manifest": manifest, "origin": str(root), "key": key}


def _readable(role: str, files: dict[str, Path]) -> list[str]:
    """The files of a folder that can change a result. Among images, a table is one only if it names some of them."""
    names = [name for name in files if not _DOCUMENTS.fullmatch(name)]
    if role != "images":
        return names
    stems = {Path(name).stem.casefold() for name in names if listing.is_image(name)}

    def names_images(table: Path) -> bool:
        text = table.read_bytes().replace(b"\0", b"").decode(errors="replace").casefold()
        return not text.isascii() or not _words(text).isdisjoint(word for stem in stems for word in _words(stem))

    return [
        name
        for name in names
        if name.lower().endswith((*listing.IMAGES, *_PACKED_IMAGES))
        or (name.lower().endswith(listing.TABLES) and names_images(files[name]))
    ]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text))


def _matching(pattern: str, folder: Path) -> tuple[Path, list[Path]]:
    """The folder that a glob stands for, and the files in it that match."""
    parts = Path(pattern).expanduser().parts
    fixed = list(itertools.takewhile(lambda part: glob.escape(part) == part, parts))
    root = folder.joinpath(*fixed).resolve()
    found = set()
    for match in map(Path, glob.glob("/".join(parts[len(fixed) :]), root_dir=root, recursive=True)):  # noqa: PTH207
        is_folder = (root / match).is_dir()
        if not any(name.startswith(_HIDDEN_FOLDERS) for name in (match if is_folder else match.parent).parts):
            found.update(_visible_files(root / match) if is_folder else [root / match])
    if found and "**" not in parts:  # In `data/test*/*/*.png`, the first wildcard only finds the data set.
        common = Path(os.path.commonpath([file.parent for file in found]))
        root = root if any(file.parent == common for file in found) else common
    return root, sorted(found)


def _visible_files(top: Path) -> list[Path]:
    def loops(child: Path) -> bool:
        return child.is_symlink() and any(above.resolve().is_relative_to(child.resolve()) for above in child.parents)

    found = []
    for folder, children, names in os.walk(top, followlinks=True):
        children[:] = [name for name in children if not (name.startswith(_HIDDEN_FOLDERS) or loops(Path(folder, name)))]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return found
