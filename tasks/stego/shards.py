"""Decoded images as steps store them, a shard at a time, and the step that decodes them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from quintain.core.errors import QuintainError
from quintain.core.files import Photos
from quintain.core.folders import Folder
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.tasks.images.data.unlabelled import FolderSource, images_under, open_source
from quintain.tasks.stego.planes import Domain, Plane, has_luminance, is_jpeg, read_plane

_IMAGES = pa.schema(
    {
        "row": pa.int64(),
        "tile": pa.int64(),
        "photo": pa.int64(),
        "source": pa.int64(),
        "texture": pa.float64(),
        "name": pa.string(),
        "shape": pa.list_(pa.int64()),
        "values": pa.large_binary(),
        "table": pa.list_(pa.int32()),
        "jpeg": pa.bool_(),
    }
)


def source_numbers(folder: Folder, image: str | None, column: str | None) -> Array | None:
    """For each image, the number of its value in a Parquet column, or of its folder."""
    if column is None:
        return None
    found = open_source(folder, image, column)
    if not isinstance(found, FolderSource):
        return found.photos
    if column != "folder":
        raise QuintainError("Image files have no columns. Write `source: folder`, with a folder for each source.")
    return np.unique([Path(name).parent.as_posix() for name in found.names], return_inverse=True)[1]


class Decode(Step, name="stego.decode"):
    """Returns the usable `images`, and the names of those `left_out`."""

    files: Photos
    rows: tuple[int, ...]
    domain: Domain
    image: str | None = None
    photo: str | None = None
    source: str | None = None
    quality: int | None = None
    tile: int | None = None
    as_found: bool = False
    """Read image files alone, and leave out any that would have to be compressed, which erases what it hides.
    Of an image's tiles only the middle one is kept, since they are not independent."""

    def run(self, context: Context) -> Output:
        folder = self.files.folder(context)
        source = images_under(folder) if self.as_found else open_source(folder, self.image, self.photo)
        sources, kept, left_out = source_numbers(folder, self.image, self.source), [], []
        for done, (row, (encoded, name)) in enumerate(zip(self.rows, source.read(self.rows), strict=True)):
            context.progress(done / len(self.rows))
            if self.as_found and self.domain == "jpeg" and not has_luminance(encoded, name):
                left_out.append(name)
                continue
            whole = read_plane(encoded, name, self.domain, self.quality)
            tiles = list(whole.tiles(self.tile)) if self.tile else [whole]
            usable = [(tile, plane) for tile, plane in enumerate(tiles) if plane.usable()]
            left_out += [name] * ((not usable) if self.as_found else len(tiles) - len(usable))
            for tile, plane in usable[len(usable) // 2 :][:1] if self.as_found else usable:
                place = {"row": row, "tile": tile, "photo": source.photos[row], "name": name, "jpeg": is_jpeg(encoded)}
                place |= {"source": 0 if sources is None else sources[row], "texture": plane.texture()}
                table = None if plane.table is None else plane.table.ravel()
                kept.append({**place, "shape": plane.values.shape, "values": plane.values.tobytes(), "table": table})
        return {
            "images": pa.Table.from_pylist(kept, _IMAGES),
            "left_out": pa.table({"name": pa.array(left_out, pa.string())}),
        }


class ImageShard(Spec):
    """One shard of covers, or of their stego versions at one payload."""

    covers: Ref
    changes: Ref | None = None
    payload: float = 0

    def load(self, context: Context) -> list[Plane]:
        planes = []
        for row in context.table(self.covers, "images", ["shape", "values", "table"]).to_pylist():
            table = np.reshape(row["table"], (8, 8)) if row["table"] else None
            values = np.frombuffer(row["values"], np.uint8 if table is None else np.int16)
            planes.append(Plane(values.reshape(row["shape"]), table))
        if self.changes is None:
            return planes
        changes = context.table(self.changes, "changes", [str(self.payload)])[0].to_pylist()
        return [plane.changed(np.frombuffer(each, np.int8)) for plane, each in zip(planes, changes, strict=True)]


def describe(context: Context, shards: Sequence[Ref], columns: list[str], output: str = "images") -> pa.Table:
    """Some columns of every `Decode` step's output."""
    return pa.concat_tables(context.table(shard, output, columns) for shard in shards)
