import numpy as np
import pytest
from PIL import Image
from scipy import ndimage


def make_photo(seed, height=48, width=48, grain=0.0):
    """Smooth enough that ±1 changes stand out, unless it is given grain."""
    rng = np.random.default_rng(seed)
    smooth = ndimage.gaussian_filter(rng.normal(0, 1, (height, width)), 5)
    levels = 128 + smooth / smooth.std() * rng.uniform(10, 20) + rng.normal(0, grain, (height, width))
    return levels.round().clip(1, 254).astype(np.uint8)


@pytest.fixture(scope="session")
def photo():
    return make_photo


@pytest.fixture(scope="session")
def covers(tmp_path_factory):
    """A folder of PGM and PNG covers of mixed sizes, and one flat image."""
    folder = tmp_path_factory.mktemp("covers")
    for seed in range(160):
        name = f"{seed:03}.{('pgm', 'png', 'PNG')[seed % 3]}"
        Image.fromarray(make_photo(seed, 40 + 8 * (seed % 2), 41 + seed % 5)).save(folder / name)
    Image.new("L", (48, 48), 7).save(folder / "flat.png")
    return folder


@pytest.fixture(scope="session")
def stego(covers):
    """Makes a small campaign; keywords replace its keys."""

    def make(**keys):
        return {
            "family": "stego",
            "data": {"covers": str(covers)},
            "train": {"embedder": "s-uniward", "payloads": [0.4, 0.6]},
            "detectors": [{"name": "milgcn", "epochs": 1}, "mean-score"],
            "payloads": [0.6],
            "trials": {"count": 40, "users": 10, "images": 12},
            **keys,
        }

    return make
