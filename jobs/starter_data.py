"""Small generated data sets, so that a starter runs before the user has brought any data."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

_ROWS = 400
_SUBJECTS = ("房间", "早餐", "前台", "大堂", "浴室", "走廊")
_OPINIONS = {"negative": ("很差", "很脏", "很吵", "很旧"), "positive": ("很好", "很棒", "很美", "很新")}
_ASIDES = ("我们周末入住", "同事也来了", "旁边有商场", "离车站不远", "行李放在楼上", "一共住了三天")


def write_covers(folder: Path) -> None:
    """Grey images of smooth noise with a little grain. A payload is easier to find in them than in photographs."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(_ROWS):
        smooth = ndimage.gaussian_filter(rng.normal(size=(64, 64)), rng.uniform(3, 6))
        levels = 128 + 20 * smooth / smooth.std() + rng.normal(0, rng.uniform(0.1, 0.6), smooth.shape)
        Image.fromarray(levels.round().clip(0, 255).astype(np.uint8)).save(folder / f"{number:03}.png")


def write_reviews(path: Path) -> None:
    """Chinese hotel reviews of one opinion and two remarks, drawn from a few phrases."""
    rng = np.random.default_rng(0)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("review", "label"))
        for label in rng.choice(list(_OPINIONS), _ROWS):
            clauses = [rng.choice(_SUBJECTS) + rng.choice(_OPINIONS[label]), *rng.choice(_ASIDES, 2, replace=False)]
            writer.writerow(("，".join(rng.permutation(clauses)), label))
