"""Plug-ins that register through entry points. They are not shipped, but they are keyed, and reloaded once edited."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path

from quintain.core.usercode import libraries
from quintain.core.usercode.snapshot import Snapshot, file_digest

digests: dict[str, str] = {}
"""For each third-party package, a digest of its files and variables as they were when it was imported."""

_snapshots: dict[str, Snapshot] = {}


def forget_changed() -> set[str]:
    """Take those that have changed out of `sys.modules`, with their helpers. Returns the names of these modules."""
    packages = {entry.module.partition(".")[0] for entry in libraries.entry_points()} - {"quintain"}
    if packages:
        importlib.invalidate_caches()
    found = {package: snapshot for package in packages if (snapshot := _snapshot(package))}
    now = {package: snapshot.key() for package, snapshot in found.items()}
    stale = [package for package in digests if digests[package] != now.get(package)]
    files = {path for package in stale for path in _snapshots[package].files}
    names = {
        name
        for name, module in (list(sys.modules.items()) if stale else ())
        if name.partition(".")[0] in stale or getattr(module, "__dict__", {}).get("__file__") in files
    }
    for name in names:
        del sys.modules[name]
    for package in now.keys() - (digests.keys() - {*stale}):
        for path in found[package].sources:
            _drop_older_bytecode(path)
    for record, new in ((digests, now), (_snapshots, found)):
        record.clear()
        record.update(new)  # type: ignore[arg-type]
    return names


def variables_of(package: str) -> list[str]:
    return sorted(_snapshots[package].variables) if package in _snapshots else []


def _snapshot(package: str) -> Snapshot | None:
    spec = libraries.spec_on_disk(package, sys.meta_path)
    if not spec:
        return None
    folders = spec.submodule_search_locations
    files = sorted(path for folder in folders for path in Path(folder).rglob("*.py")) if folders else []
    if not files and not spec.origin:
        return None
    snapshot = Snapshot.of(Path(spec.origin or files[0]).absolute(), _digest)
    for path in files:
        snapshot.observe("import", str(path.absolute()), _digest)
    return snapshot


def _digest(path: Path) -> str:
    found = path.stat()
    return _digest_of_version(path, found.st_size, found.st_ctime_ns) if found.st_size > 2**20 else file_digest(path)


@functools.lru_cache(maxsize=256)
def _digest_of_version(path: Path, *version: int) -> str:
    return file_digest(path)


def _drop_older_bytecode(source: str) -> None:
    """Python matches bytecode to its source by size and second, so it would miss a quick edit."""
    bytecode = importlib.util.cache_from_source(source)
    with contextlib.suppress(OSError):
        if not libraries.is_library(source) and os.stat(bytecode).st_mtime_ns <= os.stat(source).st_ctime_ns:
            os.unlink(bytecode)
