import io

import numpy as np
import pytest
import sealwatch
import torch
from PIL import Image

from quintain.core.errors import QuintainError
from quintain.tasks.stego.cnn import HighPass
from quintain.tasks.stego.extractor import Extractor
from quintain.tasks.stego.features.pev import statistics
from quintain.tasks.stego.features.ssgan import Gan
from quintain.tasks.stego.planes import Plane, compress, read_plane
from quintain.tasks.stego.scale import Scale


def encoded(pixels, kind, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def jpeg(photo):
    return compress(Image.fromarray(photo(0, 48, 64, grain=6)), 80)


@pytest.mark.parametrize(
    ("name", "length"), [("spam", 686), ("srmq1", 12753), ("dctr", 8000), ("jrm", 11255), ("pev", 274)]
)
def test_lengths(jpeg, name, length):
    extractor = Extractor.parse(name)
    features = extractor.features(jpeg)
    assert features.shape == (length,) and np.isfinite(features).all()
    assert extractor.frequencies == (features.min() >= 0)


def test_dctr_equals_sealwatchs(jpeg):
    reference = sealwatch.tools.flatten(sealwatch.dctr.extract(jpeg.levels() - 128, q=3.14159))
    np.testing.assert_allclose(Extractor.parse({"name": "dctr", "step": 3.14159}).features(jpeg), reference)


def test_pev_statistics_of_known_coefficients():
    values = np.zeros((2, 2, 8, 8), np.int16)
    values[:, 0, 0, 1] = 2  # Mode (0, 1) of the two left blocks.
    found = statistics(Plane(values, np.ones((8, 8), np.int32)))
    assert found[[5, 7]].tolist() == [254 / 256, 2 / 256]
    assert found[11 + 5] == found[11 + 7] == 0.5
    assert found[66:165].reshape(9, 11)[:, 7].tolist() == [0, 0, 0, 1, 0, 0, 0, 0, 0]
    assert found[165] == 1  # Two of the four pairs of blocks differ, by 2.
    assert found[168:193].reshape(5, 5)[4, 2] == 2 / 256


def test_a_jpeg_files_own_coefficients_are_read(photo):
    colour = np.stack([photo(seed, 45, 70, grain=4) for seed in range(3)], -1)
    file = encoded(colour, "JPEG", quality=92, progressive=True)
    viewer = Image.open(io.BytesIO(file))
    viewer.draft("L", viewer.size)
    plane = read_plane(file, "a", "jpeg")
    assert plane.size == (40, 64)
    assert abs(plane.pixels().astype(int) - np.asarray(viewer)[:40, :64]).max() <= 1
    assert read_plane(file, "a", "jpeg", quality=50).table[0, :2].tolist() == [16, 11]
    assert (compress(viewer, plane.table).table == plane.table).all()


def test_colour_keeps_every_change_and_deep_images_are_refused(photo):
    colour = np.stack([photo(seed) for seed in range(3)], -1)
    assert (read_plane(encoded(colour, "PNG"), "a", "spatial").values == colour[..., 1]).all()
    with pytest.raises(QuintainError, match=r"deep\.png has more than 8 bits"):
        read_plane(encoded(photo(0).astype(np.uint16) * 200, "PNG"), "deep.png", "spatial")


def test_tiles_cover_the_same_pixels_in_both_domains(jpeg):
    tiles = [list(plane.tiles(32)) for plane in (jpeg, Plane(jpeg.pixels()))]
    assert len(tiles[0]) == 2
    assert all((first.pixels() == second.values).all() for first, second in zip(*tiles, strict=True))


@pytest.mark.parametrize(
    ("name", "width", "parameters"),
    [("xunet", 128, 14_906), ("srnet", 512, 4.78e6), ("mdnnsd", 320, None), ("ssgan", 128, None)],
)
def test_network_sizes(name, width, parameters):
    body = Extractor.parse(name).build().eval()
    assert body(torch.rand(2, 1, 33, 47)).shape == (2, width)
    if parameters:
        assert sum(each.numel() for each in body.parameters()) + 2 * width + 2 == pytest.approx(parameters, rel=1e-3)


def test_the_kv_filter_removes_smooth_content():
    ramp = torch.arange(12.0)[:, None] * 3 + torch.arange(12.0) + 50
    assert HighPass()(ramp[None, None]).abs().max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xunet", "mdnnsd", "srnet"])
def test_a_network_overfits_a_few_pairs(photo, name):
    torch.manual_seed(0)
    covers = torch.tensor(np.stack([photo(seed, 16, 16) for seed in range(4)]))[:, None] / 4 - 32
    images = torch.cat([covers, covers + torch.randint(-1, 2, covers.shape)])
    extractor = Extractor.parse(name)
    _, update = extractor.trainer(extractor.build(), 1, 20, "cpu")
    losses = [update(images, torch.arange(8) // 4) for _ in range(20)]
    assert losses[-1] < losses[0] / 3


def test_both_of_ssgans_losses_reach_the_generator():
    game = Gan(torch.nn.Sequential(Extractor.parse("ssgan").build(), torch.nn.Linear(128, 2)))
    for loss in game.losses(255 * torch.rand(2, 1, 64, 64)):
        assert torch.autograd.grad(loss, game.generator[0].weight, retain_graph=True)[0].abs().max() > 0


def test_whitening_decorrelates_and_survives_a_constant_feature():
    torch.manual_seed(0)
    x = torch.cat([torch.randn(4000, 3) @ torch.tensor([[1, 1, 0], [0, 1, 5], [0, 0, 3.0]]), torch.ones(4000, 1)], 1)
    scale = Scale.fit(x, roots=False)
    white = scale.whiten((x - scale.mean) / scale.spread)
    torch.testing.assert_close(white.T.cov(), torch.tensor([1, 1, 1, 0.0]).diag(), atol=0.1, rtol=0)
