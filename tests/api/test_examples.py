import csv

import numpy as np
import pytest
import torch
from history_kit import cli
from PIL import Image

import quintain
from quintain.core.errors import QuintainError


@pytest.mark.parametrize(("eps", "exact"), [(6 / 255, "true"), (0.02, "false")])
def test_the_files_hold_the_successful_examples(model, data, tmp_path, eps, exact):
    result = quintain.evaluate(model, *data, eps=eps, attacks="square", budget=200, label="../up", progress=False)
    client = quintain.Client()
    cli(client, "examples", result.id, tmp_path / "out")
    rows = list(csv.DictReader((tmp_path / "out" / "index.csv").open()))
    assert len(rows) == result.samples["outcome"].to_pylist().count("success") > 0
    for row in rows:
        file, example = tmp_path / "out" / row["file"], result.adversarial[int(row["sample"])]
        assert file.resolve().parents[1] == tmp_path / "out" and row["exact"] == exact
        image = np.asarray(Image.open(file)).transpose(2, 0, 1) / 255
        assert np.abs(image - example.numpy()).max() < (1e-6 if exact == "true" else 0.5 / 255)
        assert exact == "true" or torch.equal(torch.tensor(np.load(file.with_suffix(".npy"))), example)
    with pytest.raises(QuintainError, match="not empty"):
        client.write_examples(result.id, tmp_path / "out")
