import base64
import io
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from quintain.core.pictures import PICTURES
from quintain.db.results import summary_outputs


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png))).astype(int)


def test_the_gallery_shows_broken_images_and_an_output_defense_gets_its_t_sne(client, campaign, toy):
    handle = client.run(campaign(defenses=["none", "sat"]))
    outputs = summary_outputs(client.database, handle.id)
    [gallery], [_, before, after] = (
        PICTURES.validate_json(client.artifacts.data(outputs[i]["pictures"])) for i in (0, 1)
    )

    rows = handle.results(samples=True).to_pylist()
    broken = [row for row in rows if row["outcome"] == "success" and row["defense"] == "none"]
    images = pq.read_table(toy / "test.parquet")["image"].to_pylist()
    for strip, row in zip(gallery.strips, broken[:8], strict=True):
        clean, attacked, difference = (pixels(base64.b64decode(tile.png)) for tile in strip.tiles)
        assert (clean == pixels(images[row["sample"]]["bytes"])).all()
        assert abs(attacked - clean).max() == round(0.04 * 255)
        assert (np.sign(difference - 127.5) == np.sign(attacked - clean))[attacked != clean].all()

    for chart in (before, after):
        assert [len(series.x) for series in chart.series] == [16] * 4
    points = np.array([point for series in before.series for point in zip(series.x, series.y, strict=True)])
    nearest = np.linalg.norm(points[:, None] - points, axis=2).argsort(axis=1)[:, 1]
    assert (nearest // 16 == np.arange(64) // 16).mean() > 0.6, "classes lie together; chance is a quarter"
    assert before.series != after.series


def test_the_stages_of_auto_are_counted(client, campaign):
    handle = client.run(campaign(attacks=["auto"]))
    _, chart = PICTURES.validate_json(client.artifacts.data(summary_outputs(client.database, handle.id)[0]["pictures"]))
    broken = [row["stage"] for row in handle.results(samples=True).to_pylist() if row["outcome"] == "success"]
    assert {bar.name: bar.y[0] for bar in chart.series} == Counter(broken)


def test_a_detectors_picture_counts_what_it_rejected(client, campaign):
    squeezing = {"name": "feature-squeezing", "threshold": 0.3}
    handle = client.run(campaign(attacks=["pgd"], defenses=[squeezing]))
    *_, chart = PICTURES.validate_json(
        client.artifacts.data(summary_outputs(client.database, handle.id)[0]["pictures"])
    )
    bars, rows = Counter({bar.name: bar.y[0] for bar in chart.series}), handle.results(samples=True).to_pylist()
    assert bars.total() == len(rows)
    assert bars["clean image rejected"] == sum(row["clean_rejected"] for row in rows)
    assert bars["clean image rejected"] + bars["example rejected"] == sum(row["prediction"] == -1 for row in rows) > 0
