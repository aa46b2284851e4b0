import io

import conseal
import numpy as np
import pytest
from PIL import Image
from scipy import special

from quintain.core import registry
from quintain.core.errors import QuintainError
from quintain.tasks.stego.embedder import Embedder, nonzero_ac, probabilities
from quintain.tasks.stego.planes import Plane, compress, read_plane

NAMES = [each.registered for each in registry.everything("embedder")]


@pytest.fixture(scope="module")
def planes(photo):
    pixels = photo(0, 64, 80, grain=3)
    pixels[:, :20] = photo(1, 64, 20, grain=12)
    return {"spatial": Plane(pixels), "jpeg": compress(Image.fromarray(pixels), 80)}


def test_wavelet_costs_equal_conseals(planes):
    x, jpeg = planes["spatial"], planes["jpeg"]
    references = {
        "s-uniward": conseal.suniward.compute_cost_adjusted(x.values),
        "wow": conseal.wow.compute_cost_adjusted(x.values),
        "j-uniward": conseal.juniward.compute_cost_adjusted(jpeg.pixels().astype(float), jpeg.values, jpeg.table),
    }
    for name, (reference, _) in references.items():
        embedder = Embedder.parse(name)
        np.testing.assert_allclose(embedder.costs(planes[embedder.domain]), reference, rtol=1e-9)


@pytest.mark.parametrize("payload", [0.05, 0.4])
def test_probabilities_equal_conseals(planes, payload):
    x = planes["spatial"]
    costs = conseal.hill.compute_cost_adjusted(x.values)
    references = {
        "hill": conseal.simulate._ternary.probability(costs, payload, x.values.size)[0],
        "mipod": conseal.mipod.probability(x.values, payload)[0],
    }
    for name, reference in references.items():
        found = probabilities(Embedder.parse(name).odds(x), payload * x.values.size)
        np.testing.assert_allclose(found, reference, atol=1e-3)


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"nsf5"}))
def test_changes_carry_the_payload(planes, name):
    embedder = Embedder.parse(name)
    cover = planes[embedder.domain]
    units = cover.values.size if embedder.domain == "spatial" else nonzero_ac(cover.values)
    odds, send = embedder.odds(cover), embedder.prepare(cover)
    for payload in (0.01, 0.4, 0.9):
        p = probabilities(odds, payload * units).astype(float)
        bits = (special.entr(p).sum() + special.entr(1 - p.sum(0)).sum()) / np.log(2)
        assert bits == pytest.approx(payload * units, rel=0.005)
        changes = send(payload, np.random.default_rng(0))
        for sign, expected in zip((1, -1), p.reshape(2, -1).sum(1), strict=True):
            assert abs((changes == sign).sum() - expected) < 4 * expected**0.5 + 1


@pytest.mark.parametrize("name", NAMES)
def test_changes_are_seeded_and_at_most_one(planes, name):
    embedder = Embedder.parse(name)
    send = embedder.prepare(planes[embedder.domain])
    first, again, other = (send(0.4, np.random.default_rng(seed)) for seed in (1, 1, 2))
    assert abs(first).max() == 1
    assert (first == again).all() and (first != other).any()


def test_nsf5_only_shrinks_nonzero_ac_coefficients(planes):
    cover = planes["jpeg"]
    stego = cover.changed(Embedder.parse("nsf5").prepare(cover)(0.4, np.random.default_rng(0)))
    assert (abs(stego.values) <= abs(cover.values)).all()
    assert (stego.values[..., 0, 0] == cover.values[..., 0, 0]).all()
    # The binary entropy of 0.0794 is 0.4.
    assert (stego.values != cover.values).sum() == pytest.approx(0.0794 * nonzero_ac(cover.values), abs=2)


@pytest.mark.parametrize("name", ["s-uniward", "wow", "hill", "mipod"])
def test_saturated_and_flat_regions_neither_wrap_nor_lose_payload(photo, name):
    pixels = photo(0, 64, 64, grain=5)
    pixels[:24], pixels[40:] = 0, 255
    cover = Plane(pixels)
    stego = cover.changed(Embedder.parse(name).prepare(cover)(0.8, np.random.default_rng(0)))
    change = abs(stego.values.astype(int) - pixels)
    assert change.max() == 1
    assert change.mean() > 0.12  # No ternary code carries 0.8 bits with fewer.


def test_an_impossible_payload_is_refused(planes):
    with pytest.raises(QuintainError, match="cannot carry"):
        Embedder.parse("hill").prepare(planes["spatial"])(1.7, np.random.default_rng(0))


def test_a_cmyk_cover_is_read_by_its_brightness():
    black = np.random.default_rng(0).integers(256, size=(48, 48), dtype=np.uint8)
    Image.fromarray(np.dstack([0 * black] * 3 + [black]), "CMYK").save(file := io.BytesIO(), "JPEG", quality=100)
    plane = read_plane(file.getvalue(), "a.jpg", "jpeg")
    assert plane.usable() and np.corrcoef(plane.pixels().ravel(), black.ravel())[0, 1] < -0.95


def test_a_jpeg_of_uniform_blocks_is_flat_since_it_has_no_room_for_a_payload():
    values, table = np.zeros((6, 6, 8, 8), np.int16), np.full((8, 8), 8)
    values[..., 0, 0] = np.arange(36).reshape(6, 6)
    assert not Plane(values, table).usable()
    values[0, 0, 0, 1] = 3
    assert Plane(values, table).usable()
