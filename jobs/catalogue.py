"""What `quintain methods` shows: everything registered that a campaign file can name."""

import inspect

from pydantic_core import to_jsonable_python

from quintain.core import registry
from quintain.core.errors import QuintainError, suggest
from quintain.core.work import Json

_INTERNAL = ("hardening", "model", "step")


def catalogue(name: str | None = None) -> list[Json]:
    """Every method, or those of one name or kind."""
    methods = [method for method in registry.everything() if method.kind not in _INTERNAL]
    chosen = [method for method in methods if name in (None, method.registered, method.kind)]
    if not chosen:
        raise QuintainError(f"No method is called '{name}'. {suggest(str(name), {m.registered for m in methods})}")
    entries = []
    for method in chosen:
        method.model_rebuild()
        summary, _, citation = inspect.cleandoc(method.__doc__ or "").partition("\n\n")
        settings = [
            {
                "name": key,
                "required": field.is_required(),
                "default": None
                if field.is_required()
                else to_jsonable_python(field.get_default(call_default_factory=True)),
                "description": " ".join((field.description or "").split()),
            }
            for key, field in method.model_fields.items()
            if field.repr
        ]
        about = {"summary": " ".join(summary.split()), "citation": " ".join(citation.split())}
        entries.append({"kind": method.kind, "name": method.registered, **about, "settings": settings})
    return entries
