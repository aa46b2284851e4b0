"""A JSON Schema of campaign and search files, for editors.

Files may use short forms that the specs' own schemas lack: a bare name or a path for a mapping, one entry for a list,
`8/255` for a number, and a grid for anything. So it catches unknown keys and leaves the rest to `quintain plan`.
"""

import inspect
import types
import typing
from typing import Any

from pydantic_core import PydanticUndefined, to_jsonable_python

from quintain.core import registry
from quintain.core.files import Files
from quintain.core.spec import Method, Spec
from quintain.core.work import Json
from quintain.jobs.search.spec import Search

_GRID = {"type": "object", "properties": {"grid": {"type": "array"}}, "required": ["grid"]}
_PLAIN = {bool: "boolean", int: "integer", float: ["number", "string"], str: ["string", "number"], type(None): "null"}


def schema() -> Json:
    definitions: Json = {}
    families = {family.registered: _Writer(definitions).of(family) for family in registry.everything("family")}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A Quintain campaign or search",
        "type": "object",
        "if": {"required": ["space"]},
        "then": _Writer(definitions).of(Search),
        "else": {"required": ["family"], **_chosen_by("family", families)},
        "definitions": definitions,
    }


def _chosen_by(key: str, options: dict[str, Json]) -> Json:
    """A mapping in which `key` decides the other keys. An unknown value may be a plug-in's."""
    cases = [
        {"if": {"properties": {key: {"const": name}}, "required": [key]}, "then": option}
        for name, option in options.items()
    ]
    return {"properties": {key: {"examples": list(options)}}, "allOf": cases or [{}]}


class _Writer:
    def __init__(self, definitions: Json) -> None:
        self._definitions = definitions

    def of(self, kind: Any) -> Json:
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin is typing.Annotated:
            return self.of(arguments[0])
        if origin in (typing.Union, types.UnionType):
            return {"anyOf": [*map(self.of, arguments)]}
        if origin is typing.Literal:
            return {"enum": list(arguments)}
        if origin is tuple:
            entry = {"if": _GRID, "else": self.of(arguments[0])}
            return {"if": {"type": "array"}, "then": {"items": entry}, "else": entry}
        if origin is dict:
            return {"type": "object", "additionalProperties": self.of(arguments[1])}
        if inspect.isclass(kind) and issubclass(kind, Spec) and not issubclass(kind, Files):
            name = f"{kind.__module__}.{kind.__qualname__}"
            if name not in self._definitions:
                self._definitions[name] = {}  # A chain of defenses refers to itself.
                self._definitions[name] = self._spec(kind)
            return {"$ref": f"#/definitions/{name}"}
        return {"type": _PLAIN[kind]} if kind in _PLAIN else {}

    def _spec(self, spec: type[Spec]) -> Json:
        if issubclass(spec, Method) and not spec.registered:
            found = {each.registered: self.of(each) for each in registry.everything(spec.kind)}
            return {"examples": list(found), "if": {"type": "object"}, "then": _chosen_by("name", found)}
        spec.model_rebuild()
        properties: Json = {"name": {}} if issubclass(spec, Method) else {}
        for key, field in spec.model_fields.items():
            properties[key] = {"if": _GRID, "else": self.of(field.annotation), "description": field.description or ""}
            if field.default is not PydanticUndefined and not isinstance(field.default, Spec | tuple):
                properties[key]["default"] = to_jsonable_python(field.default)
        about = inspect.cleandoc(spec.__doc__ or "")
        return {"description": about, "properties": properties, "additionalProperties": False}
