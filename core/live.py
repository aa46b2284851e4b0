"""Objects of a running program, which a campaign names by id: models, functions, and methods defined on the spot.

Nobody can tell what such an object depends on. So its id is drawn afresh for each campaign, and since the id is in
the key of every step that uses the object, no step is ever taken from the cache.
"""

import json
import re
import secrets
from typing import Any

from pydantic import Field, create_model
from pydantic_core import PydanticSerializationError

from quintain.core import registry
from quintain.core.errors import QuintainError
from quintain.core.spec import Method, Spec
from quintain.core.steps import Ref

KEY_PREFIX = "live-"
"""Marks the key of a step that uses such an object, or reads a step that does."""

_objects: dict[str, Any] = {}


class LiveObject(Spec):
    id: str

    def get(self) -> Any:
        if self.id not in _objects:
            name = self.id.rpartition("@")[0]
            raise QuintainError(f"{name} was an object in the program that called `evaluate`. Call that again.")
        return _objects[self.id]


def is_live(part: Spec) -> bool:
    if isinstance(part, Ref):
        return part.key.startswith(KEY_PREFIX)
    return isinstance(part, LiveObject) or type(part).__module__ == __name__


def new_id(name: str) -> str:
    return f"{name}@{secrets.token_hex(8)}"


def is_id(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r".+@[0-9a-f]{16}", value))


def add(objects: dict[str, Any]) -> None:
    """Let this process find objects by their ids. A method is registered with its id as its name."""
    _objects.update(objects)
    for identity, method in objects.items():
        if isinstance(method, Method):
            _register(identity, method)


def remove(objects: dict[str, Any]) -> None:
    for identity in objects:
        if isinstance(method := _objects.pop(identity, None), Method):
            registry.remove(method.kind, identity)


def opaque_fields(method: Method) -> set[str]:
    """The settings that have no JSON form, such as a function or a tensor."""
    found = set()
    for name in method.model_fields_set:
        try:
            json.dumps(method.model_dump(mode="json", include={name}, warnings=False), allow_nan=False)
        except (PydanticSerializationError, TypeError, ValueError):
            found.add(name)
    return found


def _register(identity: str, method: Method) -> None:
    """A subclass whose instances start with whatever of this one's state JSON cannot carry."""

    def default(value: Any) -> Any:
        return Any, Field(default_factory=lambda: value, exclude=True)

    def model_post_init(self: Method, context: Any) -> None:
        type(method).model_post_init(self, context)
        object.__setattr__(self, "__pydantic_private__", method.__pydantic_private__)

    fields = {name: default(getattr(method, name)) for name in opaque_fields(method)}
    base = type(type(method).__name__, (type(method),), {"__module__": __name__, "model_post_init": model_post_init})
    create_model(base.__name__, __base__=base, __module__=__name__, __cls_kwargs__={"name": identity}, **fields)
