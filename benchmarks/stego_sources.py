"""What `quintain rank` says of users whose source gave it no cover, when they are innocent and when they are guilty.

    python benchmarks/stego_sources.py DATA/bossbase-128 --other DATA/photos [MORE ...]

The photographs are put in the order of their numbers and cut into albums of 100. The last quarter of the albums, and
every fourth of the others, are held out; the rest are the covers. More sources are made by editing held-out
photographs, and from the images under `--other`, both cropped and halved. Each source's images are dealt to users in
their order and once only, and every user is judged as they are and with S-UNIWARD at 0.4 bits per pixel, as one of 20.
`cleared` counts those who are unlike the covers, and have `no evidence` by re-embedding.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pyarrow.dataset as ds
from PIL import Image
from stego_findings import EDITS, TUNING, USERS, LocalSandbox, embed_in, measure, planes, write

from quintain.core.steps import Array
from quintain.tasks.stego.ranking.findings import examine
from quintain.tasks.stego.ranking.images import Images
from quintain.tasks.stego.ranking.innocent import Scorer
from quintain.tasks.stego.ranking.reference import Reference

ALBUM = 100


def write_images(folder: Path, covers: Path, column: str, others: list[Path], seed: int) -> None:
    rng, found = np.random.default_rng(seed), [each.values for each in planes(covers)]
    order = ds.dataset(sorted(covers.glob("*.parquet"))).to_table([column])[0].to_numpy().argsort()
    albums = [[found[row] for row in rows] for rows in order[: len(order) // ALBUM * ALBUM].reshape(-1, ALBUM)]
    sources, side = {}, len(found[0])
    for number, album in enumerate(albums):
        if number >= 3 * len(albums) // 4 or number % 4 == 3:
            sources[f"{'album between' if number < 3 * len(albums) // 4 else 'album after'}, {number}"] = album
        else:
            write(folder / "covers" / f"{number:03}", album)
    held_out = [x for album in sources.values() for x in album]
    for name, edit in (TUNING | EDITS).items():
        sources[f"edited, {name}"] = [edit(held_out[row], rng) for row in rng.permutation(len(held_out))[:ALBUM]]
    for path in others:
        own = [each.values for each in planes(path)[:ALBUM]]
        sources[f"collection, {path.name}"] = [x[:side, :side] for x in own]
        pictures = [Image.fromarray(x[: 2 * side, : 2 * side]) for x in own]
        if min(min(each.size) for each in pictures) == 2 * side:
            halved = [each.resize((side, side), Image.Resampling.LANCZOS) for each in pictures]
            sources[f"collection, {path.name} halved"] = [np.asarray(each) for each in halved]
    for name, images in sources.items():
        write(folder / "users" / f"{name}, innocent", images)
        write(folder / "users" / f"{name}, guilty", images)
        embed_in(folder / "users" / f"{name}, guilty", "s-uniward", 0.4, rng)


def report(images: Images, kinds: Array, references: list[Reference], score: Scorer, size: int) -> None:
    findings: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for kind in np.unique(kinds):
        rows, (group, *name, truth) = np.flatnonzero(kinds == kind), kind.split(", ")
        group += " (tuning)" * (", ".join(name) in TUNING)
        for own in rows[: len(rows) // size * size].reshape(-1, size):
            found = examine(images, own, references, score, USERS, 0.05)
            findings[group, truth][found.finding if found.familiar else "cleared"] += 1
    print(f"\n{size} images a user")
    for (group, truth), said in sorted(findings.items()):
        counts = ", ".join(f"{said[name]:3} {name}" for name in ("suspect", "no evidence", "cleared", "unfamiliar"))
        print(f"  {group:16} {truth:9} {said.total():4} users: {counts}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("covers", type=Path, help="a folder of Parquet files of square images of one size")
    parser.add_argument("--column", default="boss_id", help="the photographs' numbers")
    parser.add_argument("--other", type=Path, nargs="*", default=[], help="images from other collections")
    parser.add_argument("--detector", default="milgcn")
    parser.add_argument("--images", type=int, nargs="+", default=[20, 45, 90])
    parser.add_argument("--seed", type=int, default=3)
    options, sandbox = parser.parse_args(), LocalSandbox()
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder), options.covers, options.column, options.other, options.seed)
        for source in (None, "folder"):
            print("\nEach album of the covers is a source" if source else "The covers are one source")
            measured = measure(sandbox, Path(folder), options.detector, options.seed, "spatial", source)
            for size in options.images:
                report(*measured, size)


if __name__ == "__main__":
    main()
