"""Innocent processing that a detector takes for embedding: noise, and JPEG compression."""

import zlib

import numpy as np
import pyarrow as pa

from quintain.core import seeds
from quintain.core.steps import Context, Output, Ref, Step
from quintain.tasks.stego.planes import DCT, Plane
from quintain.tasks.stego.shards import ImageShard

NOISE_RATES = (0.01, 0.03, 0.1)
"""Shares of pixels that change by ±1. Saving at JPEG quality 100 changes about 0.08."""
_SIDE = 256


class AddNoise(Step, name="stego.add-noise"):
    """Returns `changes` as `Embed` does, but they fall on smooth and textured pixels alike, as a sensor's do."""

    covers: Ref
    seed: int

    def run(self, context: Context) -> Output:
        places = context.table(self.covers, "images", ["row", "tile"]).to_pylist()
        columns: dict[float, list[bytes]] = {rate: [] for rate in NOISE_RATES}
        for place, cover in zip(places, ImageShard(covers=self.covers).load(context), strict=True):
            rng, x = seeds.stream(self.seed, "noise", place["row"], place["tile"]), cover.values
            for rate, column in columns.items():
                draw = rng.random(x.shape, np.float32)
                up, down = (draw < rate / 2) & (x < 255), (draw > 1 - rate / 2) & (x > 0)
                column.append((up.astype(np.int8) - down).tobytes())
        return {"changes": pa.table({str(rate): pa.array(each, pa.large_binary()) for rate, each in columns.items()})}


def jpeg_trace(plane: Plane) -> float:
    """How strongly the 8×8 DCT coefficients of pixels gather at whole numbers, as after JPEG at any quality.

    It is about standard normal for an image that has not been compressed on this grid. The observation is that of
    Fridrich, Goljan and Du, "Steganalysis Based on JPEG Compatibility", 2001.
    """
    rows, columns = (min(length, _SIDE) // 8 for length in plane.size)
    blocks = plane.values[: 8 * rows, : 8 * columns].reshape(rows, 8, columns, 8).swapaxes(1, 2)
    coefficients = DCT @ blocks @ DCT.T
    large = coefficients[abs(coefficients) > 1.25]  # Smooth areas gather at zero without any compression.
    return float(np.cos(2 * np.pi * large).sum() / np.sqrt(max(1, large.size) / 2))


class FindCompression(Step, name="stego.find-compression"):
    """Returns each image's `compression`: its `jpeg_trace`, or for coefficients a number for its quantisation table."""

    covers: Ref

    def run(self, context: Context) -> Output:
        jpegs = context.table(self.covers, "images", ["jpeg"])[0].to_pylist()
        found = [
            zlib.crc32(plane.table.tobytes()) if plane.table is not None else np.inf if jpeg else jpeg_trace(plane)
            for plane, jpeg in zip(ImageShard(covers=self.covers).load(context), jpegs, strict=True)
        ]
        return {"compression": np.array(found, np.float64).tobytes()}
