"""Carrying a user's files to workers that do not share their disk, through the artifact store."""

import ast
import contextlib
import glob
import hashlib
import itertools
import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from quintain.core import listing
from quintain.core.errors import QuintainError
from quintain.db.artifacts import Artifacts

if TYPE_CHECKING:
    from quintain.core.files import Files

_HIDDEN_FOLDERS = (".", "__")


def ship(request: str, folder: Path, artifacts: Artifacts) -> dict[str, str]:
    """Store the files of a `role:path` request. Returns the fields of a `Files`, or an `error`."""
    role, _, pattern = request.partition(":")
    path = (folder / Path(pattern).expanduser()).absolute()
    path = path.parent.resolve() / path.name if path.name != ".." else path.resolve()
    if path.is_file():
        root, main = path.parent, path.name
        files = _with_neighbours(path) if role == "code" else [path]
    elif role == "code":
        return {"error": f"there is no file {path}"}
    else:
        root, files = (path, _visible_files(path)) if path.is_dir() else _matching(pattern, folder)
        main = ""
        if not files:
            return {"error": f"no files match {path}"}

    sources = {file.relative_to(root).as_posix(): file for file in files}
    if role == "images" and main.lower().endswith(listing.TABLES):
        try:
            sources |= listing.beside(path)
        except (QuintainError, OSError) as error:
            return {"error": str(error)}

    def store(file: Path) -> str:
        with file.open("rb") as content:
            return artifacts.put_file(content)

    try:
        with ThreadPoolExecutor(8) as threads:
            names = dict(zip(sources, threads.map(store, sources.values()), strict=True))
    except OSError as error:
        return {"error": f"cannot copy {error.filename or path} to {artifacts.shown}: {error.strerror or error}"}
    manifest = json.dumps({"main": main, "files": names}, sort_keys=True).encode()
    return {"manifest": artifacts.put(manifest), "origin": str(root)}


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


def _with_neighbours(main: Path) -> list[Path]:
    """A Python file, the modules under its folder that it imports, and the files there that it names."""
    root, found, pending = main.parent, set(), [main]
    while pending:
        path = pending.pop()
        if path in found:
            continue
        found.add(path)
        if path.suffix != ".py":
            continue
        try:
            tree = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError):
            continue  # Importing it will say what is wrong.
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = (
                    [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                )
                for top in filter(None, (module.partition(".")[0] for module in modules)):
                    pending += [*root.glob(f"{top}.py"), *root.glob(f"{top}/**/*.py")]
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                with contextlib.suppress(OSError, ValueError):
                    named = Path(os.path.normpath(path.parent / node.value))
                    if named.is_relative_to(root) and not named.name.startswith(".") and named.is_file():
                        pending.append(named)
    return sorted(found)


class InputCache:
    """Fetches shipped files onto this machine, once."""

    def __init__(self, artifacts: Artifacts, folder: Path) -> None:
        self._artifacts = artifacts
        self._folder = folder / hashlib.sha256(artifacts.shown.encode()).hexdigest()[:8]
        self._known: dict[str, Path] = {}

    def fetch(self, files: "Files") -> Path:
        known = self._known.get(files.manifest)
        if known and files.role != "code" and known.exists():
            return known
        manifest = json.loads(self._artifacts.data(files.manifest))
        names: dict[str, str] = manifest["files"]
        # Code runs where it was written if it is there unchanged, so that it finds whatever else it reads.
        if files.role == "code" and all(_holds(Path(files.origin, name), digest) for name, digest in names.items()):
            return Path(files.origin, manifest["main"])
        target = self._folder / f"{files.role}-{files.manifest}"
        if not target.exists():
            self._unpack(names, target, copy=files.role == "code")
        self._known[files.manifest] = target / manifest["main"]
        return self._known[files.manifest]

    def _unpack(self, names: dict[str, str], target: Path, copy: bool) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=self._folder))

        def place(name: str) -> None:
            if not (draft / name).resolve().is_relative_to(draft.resolve()):
                raise QuintainError(f"A shipped file's name leads out of its folder: {name}")
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            if copy:  # Code may resolve its own path, which a link would lead into the store.
                (draft / name).write_bytes(self._artifacts.data(names[name]))
            else:
                self._artifacts.place(names[name], draft / name)

        try:
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(place, names))
            with contextlib.suppress(OSError):  # Another worker was first.
                draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _holds(path: Path, digest: str) -> bool:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == digest
    except OSError:
        return False
