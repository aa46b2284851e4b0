"""torchvision's data sets."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quintain.core.errors import QuintainError, suggest
from quintain.core.files import Fetcher, Files
from quintain.tasks.images.data.decoding import Picture
from quintain.tasks.images.data.source import Reader, Source

_NAMES = (
    *("CIFAR10", "CIFAR100", "Country211", "DTD", "EMNIST", "FashionMNIST", "FGVCAircraft", "Flowers102", "Food101"),
    *("GTSRB", "ImageNet", "Imagenette", "KMNIST", "MNIST", "OxfordIIITPet", "QMNIST", "STL10", "SVHN", "USPS"),
)
_SPLITS = {
    ("ImageNet", "test"): "val",
    ("Imagenette", "test"): "val",
    ("OxfordIIITPet", "train"): "trainval",
    ("EMNIST", "train"): "balanced",
    ("EMNIST", "test"): "balanced",
}


class TorchvisionSource(Source, name="torchvision"):
    """One of torchvision's classification data sets. `torchvision/cifar10` is short for it."""

    dataset: str
    """Its name, in any letter case."""
    root: Files | None = None
    """The folder that you give torchvision as `root`. Without it, each machine downloads to torch's cache."""
    split: str | None = None
    """torchvision's `split`, where it is not the training or test part."""

    def open(self, fetcher: Fetcher) -> Reader:
        return _open(self, self.root and fetcher.fetch(self.root))


@functools.lru_cache(maxsize=4)
def _open(source: TorchvisionSource, root: Path | None) -> Reader:
    import torch
    from torchvision import datasets

    known = {name.lower(): name for name in _NAMES}
    name = known.get(source.dataset.lower().replace("-", "").replace("_", ""))
    if name is None:
        raise QuintainError(f"'{source.dataset}' is not a torchvision data set. {suggest(source.dataset, known)}")
    make, part = getattr(datasets, name), source.part or "test"
    takes = inspect.signature(make).parameters
    arguments: dict[str, Any] = {}
    if "split" in takes:
        arguments["split"] = source.split or _SPLITS.get((name, part), "val" if part == "validation" else part)
    elif source.split or part == "validation":
        raise QuintainError(f"{name} has only a training and a test part. Choose one with `part`.")
    if "train" in takes or name == "EMNIST":
        arguments["train"] = part == "train"
    if root is None and name != "ImageNet":
        arguments["download"] = True
    try:
        return _DatasetReader(make(str(root or Path(torch.hub.get_dir()) / "datasets"), **arguments), name)
    except (RuntimeError, OSError, ValueError) as error:
        way_out = "Check that `root` is the folder you give torchvision." if root else "Give your copy as `root`."
        raise QuintainError(f"torchvision cannot open {name}: {str(error).splitlines()[0]} {way_out}") from error


class _DatasetReader(Reader):
    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset, self._name = dataset, name
        # Asking for each item would decode every image, and the data sets keep their labels under several names.
        kept = next((vars(dataset)[key] for key in ("targets", "labels", "_labels") if key in vars(dataset)), None)
        labels = np.asarray([label for _, label in dataset._samples] if kept is None else kept)
        self.set_labels(labels[:, 0] if labels.ndim == 2 else labels, name)
        names = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
        self.classes = tuple(map(str, names)) if names else None

    def images(self, rows: Sequence[int]) -> Iterator[Picture]:
        for row in rows:
            try:
                yield self._dataset[row][0]
            except OSError as error:
                raise QuintainError(f"Cannot read image {row} of {self._name}: {error}") from error
