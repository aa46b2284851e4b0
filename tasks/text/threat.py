"""What an attacker of text may do."""

from typing import Literal

from pydantic import Field

from quintain.core.spec import Number, Spec
from quintain.tasks.text.models.pretrained import Pretrained


class Threat(Spec):
    edit_rate: Number = Field(0.15, gt=0, le=1)
    """The edit distance may be this share of the text's length, and at least 1."""
    similarity: Number = Field(0.95, ge=0, le=1)
    """The share of the text that must be kept, or replaced by what looks alike, sounds alike or is a synonym."""
    budget: int = Field(500, ge=1, le=10**9)
    """Calls to the victim per text, queries and gradients together."""
    access: Literal["scores", "gradients"] = "gradients"
    """`scores` refuses attacks that need gradients."""
    protect_spans: bool = False
    """In extraction, forbid edits inside the gold spans or clauses."""
    encoder: Pretrained | None = None
    """A sentence encoder under which a final example must also stay near its original."""
    cosine: Number = Field(0.9, ge=-1, le=1)
    """How near."""
