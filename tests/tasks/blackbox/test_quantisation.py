"""What an attacker can really send and see."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from served_model import build, in_torch

from quintain.core.errors import QuintainError
from quintain.tasks.blackbox.harness.quantisation import nearest_level, quantised
from quintain.tasks.blackbox.threat import Threat

RECORDING = """
class Recording(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = plain()

    def forward(self, x):
        with open({path!r}, "ab") as file:
            file.write(x.detach().numpy().tobytes())
        return self.model(x)

build = Recording
"""
PLUGIN = """
import numpy as np
from quintain.tasks.blackbox.attack import Attack, ScoreAttack


class Shaker(ScoreAttack, name="shaker"):
    norms = ("linf", "l2")

    def search(self, sample):
        while True:
            answer = yield sample.threat.project(sample.image + sample.rng.normal(size=(1, 3, 8, 8)), sample.image)
            shown = np.exp(answer.scores)
            assert (np.isclose(shown, shown.round(2)) | np.isclose(shown, 0.005)).all() == bool(sample.threat.digits)


class Silent(Attack, name="silent"):
    norms = ("linf", "l2")
    access = property(lambda self: "label")

    def craft(self, meter, context):
        return [s.threat.project(s.image + s.rng.normal(size=(1, 3, 8, 8)), s.image)[0] for s in meter.samples]
"""


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(["linf", "l2"]),
    st.sampled_from([3, 16, 256, 4096]),
    st.integers(1, 40) | st.floats(1, 40),
    st.floats(0.01, 100),
    st.integers(0, 2**32),
)
def test_what_is_inside_stays_inside_and_what_is_on_the_grid_stays_put(norm, levels, steps, spread, seed):
    rng, eps = np.random.default_rng(seed), steps / (levels - 1)
    threat = Threat(norm=norm, eps=min(eps, 0.99) if norm == "linf" else eps, levels=levels)
    image = nearest_level(rng.random((3, 6, 5), np.float32), levels)
    x = threat.project(image + np.float32(spread * threat.level) * rng.standard_normal((8, 3, 6, 5), np.float32), image)
    images = torch.tensor(image).expand(8, -1, -1, -1)
    found = quantised(torch.tensor(x), images, threat)
    assert np.array_equal(found, nearest_level(found.numpy(), levels)) and 0 <= found.min() <= found.max() <= 1
    assert (threat.distance(found.numpy(), image) <= threat.radius).all()
    assert np.abs(found.numpy() - x).max() <= threat.level * 1.001
    assert torch.equal(quantised(found, images, threat), found)
    assert torch.equal(quantised(torch.tensor(x[3:4]), images[:1], threat), found[3:4])


def test_a_step_smaller_than_a_level_is_kept_on_average():
    images = torch.full((1, 3, 64, 64), 100 / 255)
    found = quantised(images + 0.2 / 255, images, Threat(eps=8 / 255, levels=256))
    assert 255 * float((found - images).mean()) == pytest.approx(0.2, abs=0.025)


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.0411), ("l2", 0.5)])
def test_every_query_and_example_is_an_8_bit_image(client, campaign, victim, toy, tmp_path, norm, eps):
    (tmp_path / "own.py").write_text(PLUGIN)
    attacks = ["square", "nes", "simba", "zoo", "hopskipjump", "pgd", "auto", "shaker", "silent"]
    handle = client.run(
        campaign(
            data={"test": str(toy / "test.parquet"), "limit": 16},
            plugins=[str(tmp_path / "own.py")],
            victims=[victim(RECORDING.format(path=str(tmp_path / "seen")), optimize=False)],
            threat={"norm": norm, "eps": eps, "budget": 60, "levels": 256, "digits": 2},
            attacks=attacks,
        )
    )
    rows = handle.results(samples=True).to_pylist()
    assert {row["outcome"] for row in rows} == {"success", "failure", "skipped"}
    seen = np.fromfile(tmp_path / "seen", np.float32).reshape(-1, 192)
    off_grid = np.unique(seen[(nearest_level(seen, 256) != seen).any(1)], axis=0)
    assert len(seen) > 2000 and len(off_grid) <= 5, "only the grey and the noise with which a model is first tried"
    for shard in client.examples(handle.id):
        values = shard["image"].combine_chunks().storage.flatten().to_numpy()
        assert np.array_equal(values, np.uint8(np.rint(values * 255)) / np.float32(255))
    kept = [row["distance"] for row in rows if row["attack"] in ("silent", "shaker", "pgd") and row["distance"]]
    assert len(kept) > 20 and max(kept) <= eps * (1 + 1e-5)


def test_without_levels_the_share_that_survives_as_a_png_is_reported(client, campaign):
    threat, attacks = {"norm": "l2", "eps": 0.3, "budget": 300}, [{"name": "simba", "step": 0.008}]
    handle = client.run(campaign(victims=[in_torch()], threat=threat, attacks=attacks))
    rows = {row["sample"]: row for row in handle.results(samples=True).to_pylist() if row["outcome"] == "success"}
    for shard in client.examples(handle.id):
        for sample, image in zip(
            shard["sample"].to_pylist(), shard["image"].combine_chunks().to_numpy_ndarray(), strict=True
        ):
            Image.fromarray(np.uint8(np.rint(image * 255)).transpose(1, 2, 0)).save(file := io.BytesIO(), "PNG")
            saved = torch.tensor(np.array(Image.open(file))).permute(2, 0, 1)[None] / 255
            if row := rows.get(sample):
                assert (row["as_png"] == "undone") == (build()(saved).argmax() == row["label"])
    fates = [row["as_png"] for row in rows.values()]
    assert {"survives", "undone"} <= set(fates)
    [share] = [row for row in handle.results().to_pylist() if row["metric"] == "png_survival_rate"]
    assert (share["value"], share["n"]) == (fates.count("survives") / len(fates), len(fates))


def test_rounded_scores_weaken_an_attack_that_reads_small_changes(evaluate):
    def success(**keys):
        threat = {"eps": 0.04, "budget": 400, **keys}
        return evaluate(threat=threat, attacks=["zoo"])[1]["zoo", "none", "success_rate"]["value"]

    assert success(digits=2) < success() / 2


def test_a_radius_under_one_level_is_refused(client, campaign):
    with pytest.raises(QuintainError, match=r"the least change is 0\.0039"):
        client.plan(campaign(threat={"eps": "0.5/255", "levels": 256}))
