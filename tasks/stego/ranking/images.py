"""All that a ranking measures of each image."""

from dataclasses import dataclass

import numpy as np

from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Ref
from quintain.tasks.stego.extractor import read_features


@dataclass(frozen=True)
class Images:
    """Each array has a row for each image."""

    vectors: Array
    """What the detector reads."""
    whitened: Array
    processing: Array
    """The logit that noise or editing, and not embedding, sets it apart from the covers. Zero for JPEG coefficients."""
    compression: Array
    reembedded: Array | None = None
    """For users' images, what the detector reads once the largest payload of training has been added to them."""

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: Array) -> "Images":
        return Images(*(each[rows] for each in vars(self).values() if each is not None))


class StoredImages(Spec):
    vectors: Ref
    whitened: Ref
    processing: Ref | None
    compression: tuple[Ref, ...]
    reembedded: Ref | None = None

    def load(self, context: Context) -> Images:
        vectors, whitened = (read_features(context, [each]) for each in (self.vectors, self.whitened))
        processing = read_features(context, [self.processing]).ravel() if self.processing else np.zeros(len(vectors))
        compression = np.frombuffer(b"".join(context.data(each, "compression") for each in self.compression))
        reembedded = read_features(context, [self.reembedded]) if self.reembedded else None
        return Images(vectors, whitened, processing, compression, reembedded)
