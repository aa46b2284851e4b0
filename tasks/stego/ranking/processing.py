"""Innocent processing that a detector takes for embedding: examples of it to learn from, and traces of JPEG."""

import io
import zlib

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from quintain.core import seeds
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.tasks.stego.planes import DCT, Plane
from quintain.tasks.stego.shards import ImageShard

PROCESSES = 6
_SIDE = 128


def processed(x: Array, rng: np.random.Generator) -> list[Array]:
    """`PROCESSES` versions of some pixels: with three levels of noise, resampled, compressed, and in other tones."""
    picture, (height, width) = Image.fromarray(x), x.shape
    draw = rng.uniform(-1, 1, x.shape)
    found = [x + np.sign(draw) * (abs(draw) < rate) for rate in (0.01, 0.03, 0.1)]
    shrunk = rng.uniform(0.85, 1)
    box = (0, 0, shrunk * width, shrunk * height) if rng.random() < 0.5 else (0.5, 0.5, width - 0.5, height - 0.5)
    found.append(np.asarray(picture.resize(picture.size, Image.Resampling(int(rng.integers(1, 4))), box)))
    picture.save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(90, 101)))
    found += [np.asarray(Image.open(file)), 255 * (x / 255) ** rng.uniform(0.8, 1.25) * rng.uniform(0.85, 1)]
    return [each.round().clip(0, 255).astype(np.uint8) for each in found]


class Process(Step, name="stego.process"):
    """Returns `changes` as `Embed` does, with a column for each number from 1 to `PROCESSES`."""

    covers: Ref
    seed: int

    def run(self, context: Context) -> Output:
        places, rows = context.table(self.covers, "images", ["row", "tile"]).to_pylist(), []
        for place, cover in zip(places, ImageShard(covers=self.covers).load(context), strict=True):
            versions = processed(cover.values, seeds.stream(self.seed, "process", place["row"], place["tile"]))
            rows.append([(each - cover.values).tobytes() for each in versions])  # Bytes wrap around, and back.
        columns = (pa.array([row[index] for row in rows], pa.large_binary()) for index in range(PROCESSES))
        return {"changes": pa.table({str(float(number)): each for number, each in enumerate(columns, 1)})}


def jpeg_trace(plane: Plane) -> float:
    """How strongly the 8×8 DCT coefficients of pixels gather at whole numbers, as after JPEG at any quality.

    It is the largest over the 64 positions of the grid, each about standard normal if there was no compression. The
    observation is that of Fridrich, Goljan and Du, "Steganalysis Based on JPEG Compatibility", 2001.
    """
    height, width = ((min(length, _SIDE + 7) - 7) // 8 * 8 for length in plane.values.shape)
    x = torch.tensor(plane.values[: height + 7, : width + 7], dtype=torch.float32)
    basis = torch.tensor(DCT, dtype=torch.float32)
    across = (x.unfold(1, 8, 1).contiguous() @ basis.T).flatten(1)  # (rows, left × frequency)
    traces = []
    for top in range(8):
        both = (basis @ across[top : top + height].view(-1, 8, width * 8)).view(height, -1).abs_()
        large = both.gt(1.5).float()  # Smooth areas gather at zero without any compression.
        gathered = both.mul_(2 * torch.pi).cos_().mul_(large)
        total, count = (each.sum(0).view(-1, 8, 8).sum((0, 2)) for each in (gathered, large))
        traces.append(total / (count.clamp_min(1) / 2).sqrt())
    return float(torch.stack(traces).max())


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
