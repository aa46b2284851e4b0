"""Successful adversarial examples, as arrays and as image files."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from quintain.core import stored_examples
from quintain.core.errors import QuintainError
from quintain.core.steps import Array
from quintain.core.work import Json, Outputs
from quintain.db import results
from quintain.db.artifacts import Artifacts
from quintain.db.database import Database
from quintain.jobs import export


def successes(artifacts: Artifacts, outputs: dict[str, Outputs], cell: Json) -> Iterator[tuple[Json, Array]]:
    """The per-sample row and the (C, H, W) image of each example that the judge accepted in one cell."""
    for key in cell["sample_keys"]:
        if "examples" in (shard := outputs.get(key, {})) and "samples" in shard:
            rows = {row["sample"]: row for row in artifacts.table(shard["samples"]).to_pylist()}
            broken = {sample for sample, row in rows.items() if row["outcome"] == "success"}
            examples = stored_examples.by_sample(functools.partial(artifacts.output, shard), broken)
            yield from ((rows[sample], image) for sample, image in examples.items() if sample in broken)


def write(database: Database, artifacts: Artifacts, campaign: str, folder: Path) -> pa.Table:
    """A folder of PNG files for each cell, and `index.csv`. An example that 8 bits would change is also a .npy file."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise QuintainError(f"{folder} is not empty. Name a new folder.")
    outputs, index = results.step_outputs(database, campaign), []
    for cell in results.cells_of(database, campaign):
        place = "_".join(map(str, (cell["cell"], *cell["coordinates"].values())))
        own = folder / re.sub(r"[^\w.=+-]+", "-", place)[:60]
        for row, image in successes(artifacts, outputs, cell):
            own.mkdir(parents=True, exist_ok=True)
            file, whole = own / f"{row['sample']}.png", (image * 255).round().astype(np.uint8)
            Image.fromarray(whole[0] if len(whole) == 1 else whole.transpose(1, 2, 0)).save(file)
            if not (exact := bool(np.abs(image - whole / np.float32(255)).max() < 1e-6)):
                np.save(file.with_suffix(".npy"), image)
            index.append({"file": file.relative_to(folder).as_posix(), "exact": exact, **cell["coordinates"], **row})
    if not index:
        raise QuintainError(f"{campaign} has no successful example that is an image. See `quintain results --samples`.")
    table = export.table_of(index)
    export.write_csv(table, folder / "index.csv")
    return table
