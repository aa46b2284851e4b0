"""Recipes that begin with a trained hash model."""

from typing import Any

from pydantic import Field, model_validator

from quintain.core.spec import Number
from quintain.tasks.retrieval.hashers.pairwise import Pairwise
from quintain.tasks.retrieval.hashers.training import Recipe


class Further(Recipe):
    """Trains a hash model further. Its database is encoded, and every attack crafted, anew."""

    stepped = True

    base: Pairwise = Field("dpsh")  # type: ignore[assignment]
    """The model to start from: dpsh, dph or hashnet. `bits` and `backbone` may also be written beside `base`."""
    batch: int = Field(32, ge=2)
    """Items per update."""
    rate: Number = Field(0.001, gt=0)
    """The learning rate."""
    backbone_rate: Number = Field(1, gt=0)
    """The backbone's learning rate, as a share of `rate`."""

    @model_validator(mode="wrap")
    @classmethod
    def _forward_to_base(cls, data: Any, handler: Any) -> Any:
        if isinstance(data, dict) and (given := {key: data[key] for key in ("bits", "backbone") if key in data}):
            base = data.get("base", "dpsh")
            data = {key: value for key, value in data.items() if key not in given}
            data["base"] = {**(base if isinstance(base, dict) else {"name": base}), **given}
        return handler(data)
