from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage

from quintain.core.errors import QuintainError
from quintain.core.files import Files
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.defense import Defense
from quintain.tasks.images.diffusion.filters import blur, ssim
from quintain.tasks.images.diffusion.guidance import Guidance, guidance_gradient
from quintain.tasks.images.diffusion.prior import load_prior
from quintain.tasks.images.diffusion.sampler import respaced, reverse
from quintain.tasks.images.diffusion.vgg import Vgg, lpips
from quintain.tasks.images.purifiers.impure import Autoencoder
from quintain.tasks.images.purifiers.purifier import LoadedPurifier
from quintain.tasks.images.victims.noise import RowNoise

HERE = SimpleNamespace(fetch=lambda files: Path(files.manifest))


def local(path):
    return Files(manifest=str(path), origin=str(path))


def images(*shape):
    return 0.25 + torch.rand(*shape, generator=torch.Generator().manual_seed(0)) / 2


def noise(count, first=0):
    return RowNoise(np.arange(first, first + count, dtype=np.uint64)).like


def purifier(name="retpur", **keys):
    return Defense.parse({"name": name, "prior": "a/b", "depth": 20, "steps": 3, **keys})


@pytest.fixture
def loaded(files):
    return LoadedPurifier(
        load_prior(local(files / "prior"), HERE), Vgg(local(files / "vgg.safetensors"), HERE), None, "cpu"
    )


@pytest.mark.slow
@pytest.mark.parametrize("steps", [None, 4])
@pytest.mark.parametrize(
    "settings",
    [{}, {"outputs": 6, "variance_type": "learned_range"}, {"prediction_type": "v_prediction", "clip_sample": False}],
    ids=str,
)
def test_the_sampler_is_that_of_diffusers(make_prior, tmp_path, settings, steps):
    from diffusers import DDPMScheduler

    prior = load_prior(local(make_prior(tmp_path, **settings)), HERE).requires_grad_(False)
    scheduler, levels = DDPMScheduler.from_pretrained(tmp_path / "scheduler"), respaced(14, steps)
    scheduler.set_timesteps(timesteps=[level - 1 for level in levels[:-1]])
    start = expected = 2 * images(2, 3, 8, 8) - 1
    theirs, ours = (torch.Generator().manual_seed(1) for _ in range(2))
    for index in scheduler.timesteps:
        answer = prior.unet(expected, index).sample
        step = scheduler.step(answer, index, expected, generator=theirs)
        expected = step.prev_sample if index != levels[-2] - 1 else step.pred_original_sample
    found = reverse(prior, start, levels, lambda x: torch.randn(x.shape, generator=ours))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("shape", [(3, 8, 8), (3, 13, 19), (1, 8, 8)])
def test_an_oracle_denoiser_recovers_its_image_at_any_size(loaded, shape):
    def oracle(x, index):
        signal = loaded.prior.signal[index + 1]
        return SimpleNamespace(sample=(x - signal**0.5 * 0.4) / (1 - signal) ** 0.5)

    loaded.prior.unet.forward = oracle
    for fit in ("tile", "resize"):
        found = purifier("diffpure", fit=fit).purify(loaded, images(2, *shape), noise(2))
        torch.testing.assert_close(found, torch.full((2, *shape), 0.7))


def test_retpur_without_guidance_is_diffpure(loaded):
    x = images(2, 3, 8, 8)
    plain = purifier("diffpure").purify(loaded, x, noise(2))
    assert torch.equal(purifier(scale=0).purify(loaded, x, noise(2)), plain)
    for guided in (purifier(scale=50), purifier("gdmp"), purifier(schedule="constant")):
        assert ssim(guided.purify(loaded, x, noise(2)), x).mean() > ssim(plain, x).mean()


def test_by_default_a_level_is_guided_as_in_equation_11(loaded):
    query, x = 2 * images(2, 1, 3, 8, 8) - 1
    method, betas = purifier(), np.linspace(1e-4, 0.02, 1000)
    variance = betas[19] * (1 - (1 - betas[:19]).prod()) / (1 - (1 - betas[:20]).prod())
    expected = 150 * 8**2 / 256**2 * variance * guidance_gradient(method.distance_from(query, loaded.vgg), x)
    found = method.guide(loaded, query, noise(1))(x, 20, range(20, 19, -1))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("keys", [{"schedule": "constant"}, {"distance": "mse", "sigma": 0}, {"name": "gdmp"}], ids=str)
def test_no_scale_makes_a_few_calls_overshoot_the_query(loaded, keys, steps):
    x = images(3, 3, 8, 8)
    unguided, *guided = (
        (purifier(**keys, steps=steps, scale=scale).purify(loaded, x, noise(3)) - x).flatten(1).norm(dim=1)
        for scale in (0, 10, 1e3, 1e6)
    )
    assert all((each < unguided).all() for each in guided)


def test_each_level_is_guided_as_in_equation_31_and_jumps_keep_the_total(loaded):
    x, seen = images(1, 3, 8, 8), []
    plain = reverse(loaded.prior, x, [1, 0], noise(1))
    torch.testing.assert_close(reverse(loaded.prior, x, [1, 0], noise(1), lambda x, *_: x / 10), plain - x / 10)
    reverse(loaded.prior, x, respaced(45, 4), noise(1), lambda x, _, over: seen.extend(over) or 0)
    assert seen == list(range(45, 0, -1))


@pytest.mark.parametrize(
    "keys", [{"scale": 2, "schedule": "constant"}, {"name": "gdmp", "reference": "noised", "rounds": 2}]
)
def test_a_result_does_not_depend_on_its_batch(loaded, keys):
    loaded.prior.double(), loaded.vgg.double()  # In float32, rounding can move the winner of a max-pool.
    x, method = images(3, 3, 10, 12).double(), purifier(**keys)
    together, alone = method.purify(loaded, x, noise(3)), method.purify(loaded, x[2:], noise(1, first=2))
    torch.testing.assert_close(together[2:], alone, atol=1e-9, rtol=0)


def test_the_checkpointed_gradient_through_guidance_matches_finite_differences(loaded):
    loaded.prior.double(), loaded.vgg.double()
    x, weights, direction = images(3, 1, 3, 8, 8).double()

    def loss(x):
        return (weights * purifier(scale=1, schedule="constant").purify(loaded, x, noise(1))).sum()

    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    with torch.no_grad():
        difference = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    assert float((gradient * direction).sum()) == pytest.approx(float(difference), rel=1e-4)


@pytest.mark.parametrize("distance", ["mixed", "vgg", "ssim", "lpips", "cosine", "mse"])
def test_a_small_step_of_guidance_lowers_the_distance(loaded, monkeypatch, distance):
    monkeypatch.setattr("quintain.tasks.images.diffusion.vgg._lpips_weights", lambda *_: [torch.ones(1, 8, 1, 1)] * 5)
    query, x = 2 * images(2, 2, 3, 8, 8) - 1
    measure = Guidance(distance=distance).distance_from(query, loaded.vgg)
    assert measure(query).abs().max() < 1e-4
    assert (measure(x - 0.1 * guidance_gradient(measure, x)) < measure(x)).all()


def test_blur_and_ssim_are_scipys():
    x, y = images(2, 1, 1, 9, 14).double()

    def window(z, sigma=1.5, radius=5):
        return ndimage.gaussian_filter(z[0, 0].numpy(), sigma, mode="mirror", radius=radius)

    np.testing.assert_allclose(blur(x, 3, 0.5)[0, 0], window(x, 0.5, 1))
    a, b = window(x), window(y)
    variances, covariance = window(x * x) - a * a + window(y * y) - b * b, window(x * y) - a * b
    expected = (2 * a * b + 1e-4) * (2 * covariance + 9e-4) / (a * a + b * b + 1e-4) / (variances + 9e-4)
    assert float(ssim(x, y)) == pytest.approx(expected.mean())


def test_impure_puts_every_patch_back_once_in_its_own_place():
    network = Autoencoder(Frame(channels=1, height=6, width=6), 2, 32, 1).requires_grad_(False)
    network.decoder, network.blend = torch.nn.Identity(), torch.nn.Identity()
    (
        network.bridge.weight.zero_(),
        network.bridge.bias.zero_(),
        network.paint.bias.zero_(),
        network.paint.weight.fill_(1),
    )
    network.decoder_places.copy_(torch.arange(9.0)[:, None] / 32)
    assert (2 * network(images(2, 1, 6, 6), noise(2)) - 1)[:, 0, ::2, ::2].flatten(1).tolist() == [list(range(9))] * 2


def test_a_wrong_prior_or_depth_is_named(loaded, tmp_path):
    with pytest.raises(QuintainError, match="Cannot load the prior"):
        load_prior(local(tmp_path), HERE)
    with pytest.raises(QuintainError, match="has 1000 levels"):
        purifier(depth=1001).purify(loaded, images(1, 3, 8, 8), noise(1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips_is_that_of_its_authors_package(tmp_path):
    package, resaved = pytest.importorskip("lpips"), tmp_path / "linear.pt"
    # Its own file is in a format that torch no longer reads by default.
    torch.save(torch.load(f"{package.__path__[0]}/weights/v0.1/vgg.pth", "cpu", weights_only=False), resaved)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = package.LPIPS(net="vgg", pnet_rand=True, model_path=resaved, verbose=False)
    state = {f"features.{name.partition('.')[2]}": weight for name, weight in theirs.net.state_dict().items()}
    torch.save(state, tmp_path / "vgg.pt")
    vgg, (x, y) = Vgg(local(tmp_path / "vgg.pt"), HERE), images(4, 3, 32, 32).split(2)
    expected = theirs(x, y, normalize=True).flatten()
    torch.testing.assert_close(lpips(vgg(x, 5), vgg(y, 5)), expected, rtol=1e-3, atol=0)
