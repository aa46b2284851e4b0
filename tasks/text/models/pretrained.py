"""Models in Hugging Face's format, by name or folder. Code that comes with a model is never run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from quintain.core.errors import QuintainError, require
from quintain.core.files import Fetcher, Files
from quintain.core.spec import Spec

BERT = "google-bert/bert-base-chinese"


class Pretrained(Spec):
    """Written as a name on the Hub, or as `{path: folder}`."""

    model: str | None = None
    """Its name on the Hub."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    path: Files | None = None
    """In place of `model`, a folder to which `save_pretrained` wrote the model and its tokenizer."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.model) == bool(self.path) or str(self.model).startswith((".", "/", "~")):
            raise ValueError("give either `model`, a name on the Hub, or `path`, a folder.")
        return self

    def pinned(self) -> Self:
        """With the commit that its revision is now, so that new weights under an old name get a new key."""
        if not self.model:
            return self
        with self._explained():
            config = require("huggingface_hub", "text").hf_hub_download(
                self.model, "config.json", revision=self.revision
            )
        return self.replace(revision=Path(config).parent.name)

    def read(self, loader: str, fetcher: Fetcher, **options: Any) -> Any:
        """What one of transformers' `Auto` classes makes of it."""
        transformers = require("transformers", "text")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        where = fetcher.fetch(self.path) if self.path else self.model
        with self._explained():
            return getattr(transformers, loader).from_pretrained(
                str(where), revision=self.revision, trust_remote_code=False, **options
            )

    def weights(self, loader: str, fetcher: Fetcher, purpose: str | None = None, **options: Any) -> Any:
        """The model in float32. With a `purpose`, every weight that it needs must be in its files."""
        # On a GPU, `use_kernels` would fetch compiled layers from the Hub and run them.
        options |= {"output_loading_info": True, "weights_only": True, "use_kernels": False}
        model, report = self.read(loader, fetcher, **options)
        if purpose and report["missing_keys"]:
            missing = min(report["missing_keys"])
            raise QuintainError(f"{self.model or 'The folder'} has no weights for {missing}, so it is no {purpose}.")
        return model.float().eval()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise QuintainError(f"Cannot load {self.model or 'the folder'}: {cause}") from error


def token_limit(model: Any, tokenizer: Any) -> int:
    return int(min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 2**20)))
