import numpy as np
import pyarrow as pa
import pytest

from quintain.core import stored_examples
from quintain.db.artifacts import Artifacts

EPS = np.float32(8 / 255)


def photos(rng, count, shape):
    """Smooth 8-bit images, with areas of pure black and white."""
    walk = rng.integers(-3, 4, (count, *shape)).cumsum(-1) + rng.integers(-20, 275, (count, 1, 1, 1))
    return walk.clip(0, 255).astype(np.uint8) / np.float32(255)


def signed(rng, clean):
    return (clean + EPS * rng.choice(np.float32([-1, 1]), clean.shape)).clip(0, 1)


CHANGES = {
    "none": lambda rng, clean: clean,
    "signs": signed,
    "levels": lambda rng, clean: (
        (np.rint(clean * 255) + rng.integers(-8, 9, clean.shape)).astype("f") / np.float32(255)
    ),
    "noise": lambda rng, clean: clean + rng.normal(0, 0.01, clean.shape).astype("f"),
    "any bits": lambda rng, clean: rng.integers(2**32, size=clean.shape, dtype=np.uint32).view("f"),
    "not numbers": lambda rng, clean: rng.choice(np.float32([np.nan, np.inf, -np.inf, -0.0, 1e-45]), clean.shape),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 5), (3, 100, 130)])
def test_every_bit_comes_back(tmp_path, change, shape):
    rng, artifacts = np.random.default_rng(0), Artifacts(str(tmp_path))
    for clean, samples in ((photos(rng, 5, shape), [4, 0, 3, 1]), (rng.random((5, *shape), np.float32), [2])):
        x = CHANGES[change](rng, clean)
        tables = stored_examples.outputs({sample: x[sample] for sample in samples}, dict(enumerate(clean)), 8 / 255)
        found = stored_examples.by_sample(lambda name, tables=tables: artifacts.table(artifacts.put(tables[name])))
        assert list(found) == samples
        assert [found[sample].tobytes() for sample in samples] == [x[sample].tobytes() for sample in samples]


def test_a_table_of_all_examples_and_a_few_alone():
    rng = np.random.default_rng(0)
    x = signed(rng, clean := photos(rng, 5, (3, 150, 150)))
    tables = stored_examples.outputs(dict(enumerate(x)), dict(enumerate(clean)), 8 / 255)
    assert np.array_equal(stored_examples.read(tables.get)["image"].combine_chunks().to_numpy_ndarray(), x)
    [(sample, example)] = stored_examples.by_sample(tables.get, [3]).items()
    assert sample == 3 and np.array_equal(example, x[3])


def test_a_shard_without_examples_still_has_their_shape():
    table = stored_examples.read(stored_examples.outputs({}, {0: np.zeros((3, 4, 5), "f")}, 0.1).get)
    assert not len(table) and table["image"].type == pa.fixed_shape_tensor(pa.float32(), (3, 4, 5))


def test_a_step_of_fixed_size_takes_under_three_bits_and_cells_share_their_clean_images():
    rng = np.random.default_rng(0)
    clean = dict(enumerate(photos(rng, 4, (3, 64, 64))))
    first, second = (
        stored_examples.outputs({row: signed(rng, clean[row]) for row in rows}, clean, 8 / 255)
        for rows in ([0, 1, 2], [1, 2, 3])
    )
    assert first["clean"].equals(second["clean"])
    assert 8 * first["examples"].nbytes < 3 * 3 * clean[0].size
