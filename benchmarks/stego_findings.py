"""How often `quintain rank` calls a guilty user suspect, and how often an innocent one.

    python benchmarks/stego_findings.py DATA/bossbase --other DATA/photos [MORE ...] [--domain jpeg]

Three quarters of the covers train and calibrate a detector, as `rank` does. The rest become users' images: as they
are, with a payload, and saved or edited in several ways. Images under `--other` are cut to the
covers' size. Features are computed once, and each seeded folder then has one guilty user, eleven innocent ones of the
covers' source, and eight of other kinds. Users with only a fifth of their images of such a kind are counted apart.
`rank` calls nobody suspect by a JPEG embedder, so with `--domain jpeg` the suspects are those whom it would have named.
"""

import argparse
import io
import itertools
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import jpeglib
import numpy as np
from PIL import Image, ImageFilter

from quintain.core.files import Files, Photos
from quintain.core.steps import Array
from quintain.tasks.blackbox.sandbox import Sandbox
from quintain.tasks.images.data.unlabelled import open_source
from quintain.tasks.stego.campaign import REAL_SHARES
from quintain.tasks.stego.classifier import ImageClassifier
from quintain.tasks.stego.covers import CoverData, ImageSet
from quintain.tasks.stego.detector import Detector
from quintain.tasks.stego.embedder import Embedder
from quintain.tasks.stego.extractor import Extractor
from quintain.tasks.stego.planes import Domain, Plane, read_plane
from quintain.tasks.stego.ranking.findings import UNCALIBRATED, examine
from quintain.tasks.stego.ranking.images import Images
from quintain.tasks.stego.ranking.innocent import Scorer
from quintain.tasks.stego.ranking.planning import RankingPlan
from quintain.tasks.stego.ranking.reference import Reference
from quintain.tasks.stego.shards import Decode, describe
from quintain.tasks.stego.training import Training, TrainingPlan

Edit = Callable[[Array, np.random.Generator], Array]
USERS, QUALITY = 20, 80


def saved(form: str, quality: int) -> Edit:
    def edit(x: Array, rng: np.random.Generator) -> Array:
        Image.fromarray(x).save(file := io.BytesIO(), form, quality=quality)
        return np.asarray(Image.open(file).convert("L"))

    return edit


TUNING: dict[str, Edit] = {
    **{f"JPEG {quality}": saved("JPEG", quality) for quality in (100, 98, 95, 90, 75)},
    "JPEG 99, cropped": lambda x, rng: saved("JPEG", 99)(x, rng)[3:, 5:],
    "WebP 95": saved("WEBP", 95),
    "resized": lambda x, rng: np.asarray(Image.fromarray(x).resize((len(x[0]) * 9 // 10, len(x) * 9 // 10))),
    "sharpened": lambda x, rng: np.asarray(Image.fromarray(x).filter(ImageFilter.UnsharpMask(1, 15, 0))),
    "darkened": lambda x, rng: x * 0.9,
    "gamma 0.9": lambda x, rng: 255 * (x / 255) ** 0.9,
    **{f"noise {sigma}": lambda x, rng, sigma=sigma: x + rng.normal(0, sigma, x.shape) for sigma in (0.3, 0.5)},
}
"""What the limits of `ranking/reference.py` were chosen on, with seed 0."""
EDITS: dict[str, Edit] = {
    **{f"JPEG {quality}": saved("JPEG", quality) for quality in (99, 96, 95, 80)},
    "JPEG 100, turned": lambda x, rng: np.rot90(saved("JPEG", 100)(x, rng)[:-2, 1:]),
    "WebP 100": saved("WEBP", 100),
    "rotated": lambda x, rng: np.asarray(Image.fromarray(x).rotate(1, Image.Resampling.BICUBIC))[2:-2, 2:-2],
    "median": lambda x, rng: np.asarray(Image.fromarray(x).filter(ImageFilter.MedianFilter(3))),
    "contrast": lambda x, rng: 128 + 1.1 * (x - 128.0),
    "shot noise": lambda x, rng: x + rng.normal(0, 0.05 * np.sqrt(x + 1.0)),
}
BEFORE_JPEG: dict[str, Edit] = {
    **{f"JPEG {quality}": saved("JPEG", quality) for quality in (95, 85, 78, 60)},
    "JPEG 80, cropped": lambda x, rng: saved("JPEG", 80)(x, rng)[3:, 5:],
    "WebP 80": saved("WEBP", 80),
    **{f"noise {sigma}": lambda x, rng, sigma=sigma: x + rng.normal(0, sigma, x.shape) for sigma in (1, 2, 4)},
    **{name: TUNING[name] for name in ("resized", "sharpened")},
    **{name: EDITS[name] for name in ("median", "contrast")},
}
"""Every file is then saved at the covers' quality, since another would be set aside for its table alone."""
GUILTY = {
    "spatial": [("s-uniward", 0.4), ("s-uniward", 0.2), ("hill", 0.4)],
    "jpeg": [("j-uniward", 0.4), ("uerd", 0.4), ("nsf5", 0.2)],
}
"""The detector is trained on the first embedder."""
FEATURES = {"spatial": "spam", "jpeg": "dctr"}


class LocalSandbox(Sandbox):
    def fetch(self, files: Files) -> Path:
        return Path(str(files.origin))


def planes(path: Path) -> list[Plane]:
    source = open_source(path)
    return [read_plane(*file, "spatial") for file in source.read(range(len(source.photos)))]


def as_bytes(x: Array) -> Array:
    return x.round().clip(0, 255).astype(np.uint8)


def write(folder: Path, images: Sequence[Array], domain: Domain = "spatial") -> None:
    folder.mkdir(parents=True)
    for number, x in enumerate(images):
        suffix = "pgm" if domain == "spatial" else "jpg"
        Image.fromarray(as_bytes(x)).save(folder / f"{number:05}.{suffix}", quality=QUALITY)


def embed_in(folder: Path, embedder: str, payload: float, rng: np.random.Generator) -> None:
    domain = Embedder.parse(embedder).domain
    for path in sorted(folder.iterdir()):
        cover = read_plane(path.read_bytes(), path.name, domain)
        stego = cover.changed(Embedder.parse(embedder).prepare(cover)(payload, rng))
        if domain == "spatial":
            Image.fromarray(stego.values).save(path)
        else:
            jpeglib.from_dct(Y=stego.values, qt=stego.table[None].astype(np.uint16)).write_dct(path)


def write_images(folder: Path, options: argparse.Namespace) -> None:
    rng, found = np.random.default_rng(options.seed), [each.values for each in planes(options.covers)]
    found, domain = [found[row] for row in rng.permutation(len(found))[: options.limit]], options.domain
    own, users = found[3 * len(found) // 4 :], folder / "users"
    write(folder / "covers", found[: -len(own)], domain)
    write(users / "same source", own, domain)
    for index, (embedder, payload) in enumerate(GUILTY[domain]):
        write(kind := users / f"guilty, {embedder} {payload}", own[: options.edited if index else None], domain)
        embed_in(kind, embedder, payload, rng)
    for name, edit in (TUNING if options.tuning else EDITS if domain == "spatial" else BEFORE_JPEG).items():
        write(users / name, [edit(x, rng) for x in own[: options.edited]], domain)
    for path in options.other:
        tiles = [tile.values for each in planes(path) for tile in itertools.islice(each.tiles(len(own[0])), 2)]
        write(users / path.name, [tiles[row] for row in rng.permutation(len(tiles))[: options.edited]], domain)


def measure(
    sandbox: LocalSandbox, folder: Path, detector: str, seed: int, domain: Domain, source: str | None = None
) -> tuple[Images, Array, list[Reference], Scorer]:
    """The users' images and the kind of each, and what judges them."""
    data = CoverData(covers=Photos(manifest="", origin=str(folder / "covers")), source=source)
    covers, features = data.image_set(sandbox, "train", domain, seed), Extractor.parse(FEATURES[domain])
    training = Training.model_validate({"embedder": GUILTY[domain][0][0], "shares": REAL_SHARES})
    plan = RankingPlan(
        TrainingPlan(covers, training, features, ImageClassifier(), (), seed), data, Detector.parse(detector)
    )
    files = open_source(folder / "users")
    decode = Decode(files=Photos(manifest="", origin=str(folder / "users")), rows=(), domain=domain, as_found=True)
    users = ImageSet.of(sandbox, "users", files, range(len(files.photos)), decode)
    kinds = np.array([name.partition("/")[0] for name in describe(sandbox, users.shards, ["name"])[0].to_pylist()])
    calibration, images = plan.calibration(), plan.measure_users(users).load(sandbox)
    return images, kinds, calibration.references(sandbox), calibration.scorer(sandbox)


def report(
    images: Images, kinds: Array, references: list[Reference], score: Scorer, size: int, folders: int, seed: int
) -> None:
    rng, rows = np.random.default_rng([seed, size]), {kind: np.flatnonzero(kinds == kind) for kind in np.unique(kinds)}
    guilty = [kind for kind in rows if kind.startswith("guilty")]
    foreign = [kind for kind in rows if kind not in (*guilty, "same source") and len(rows[kind]) >= size]
    findings: dict[str, Counter[str]] = defaultdict(Counter)

    def judge(kind: str, share: float = 1) -> str:
        count = round(share * size)
        bag = [rng.choice(rows[kind], count, False), rng.choice(rows["same source"], size - count, False)]
        said = examine(images, np.concatenate(bag), references, score, USERS, 0.05)
        found = "suspect" if said.reason == UNCALIBRATED else said.finding
        findings[kind + ", a fifth" * (share < 1)][found] += 1
        return found

    alarms = 0
    for _ in range(folders):
        for kind in guilty:
            judge(kind)
        innocent = [judge("same source") for _ in range(11)]
        alarms += "suspect" in innocent + [judge(rng.choice(foreign)) for _ in range(8)]
        for _ in range(4):
            judge(rng.choice(foreign), 0.2)
    print(f"\n{size} images a user: {alarms} of {folders} folders have an innocent suspect.")
    for kind, found in sorted(findings.items()):
        print(f"  {kind:28} {found.total():5} users, {found['suspect']:4} suspect, {found['unfamiliar']:4} unfamiliar")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("covers", type=Path, help="a folder of square images of one size, or of Parquet files")
    parser.add_argument("--other", type=Path, nargs="*", default=[], help="images from other sources")
    parser.add_argument("--domain", choices=list(GUILTY), default="spatial")
    parser.add_argument("--limit", type=int, help="use this many of the covers")
    parser.add_argument("--edited", type=int, default=500, help="images of each other kind")
    parser.add_argument("--detector", nargs="+", default=["milgcn"])
    parser.add_argument("--images", type=int, nargs="+", default=[20, 50, 200])
    parser.add_argument("--folders", type=int, default=200)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--tuning", action="store_true", help="use the edits on which the limits were chosen")
    options, sandbox = parser.parse_args(), LocalSandbox()
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder), options)
        for detector in options.detector:
            print(f"\n{detector}")
            measured = measure(sandbox, Path(folder), detector, options.seed, options.domain)
            for size in options.images:
                report(*measured, size, options.folders, options.seed)


if __name__ == "__main__":
    main()
