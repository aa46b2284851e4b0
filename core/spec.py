"""Specs: the frozen settings that describe every method, model and step."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, computed_field, model_validator
from pydantic_core import core_schema

from quintain.core import registry
from quintain.core.errors import suggest
from quintain.core.usercode.interception import bundle_of

_FRACTION = re.compile(r"\s*(-?[\d.]+(?:e-?\d+)?)\s*/\s*([\d.]+)\s*")


def read_fraction(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    if isinstance(value, str) and (match := _FRACTION.fullmatch(value)):
        if float(match[2]) == 0:
            raise ValueError("divides by zero")
        return float(match[1]) / float(match[2])
    return value


Number = Annotated[float, BeforeValidator(read_fraction)]
"""A finite float that may be written as a fraction, such as `8/255`."""


class Spec(BaseModel):
    """Settings that are validated once and never change. A string after a field documents it."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_default=True,
        defer_build=True,
    )

    __bundle__: ClassVar[Any] = None
    """The bundle of a user's code that defined this very class, if one did."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__bundle__ = bundle_of(cls.__module__)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        # Dumps carry computed fields, which are not settings.
        data = {key: value for key, value in data.items() if key not in cls.model_computed_fields}
        for key in data:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggest(str(key), cls.model_fields)}")
        return data

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Unlike `model_copy`, it validates."""
        return type(self)(**{**vars(self), **changes})

    def dump(self) -> dict[str, Any]:
        """The JSON form, from which an equal spec validates."""
        return self.model_dump(mode="json")

    def walk(self) -> Iterator["Spec"]:
        """This spec and every spec inside it."""
        pending: list[Any] = [self]
        while pending:
            item = pending.pop()
            if isinstance(item, Spec):
                yield item
                pending.extend(reversed([getattr(item, field) for field in type(item).model_fields]))
            elif isinstance(item, tuple | list):
                pending.extend(reversed(item))
            elif isinstance(item, dict):
                pending.extend(reversed(item.values()))

    def parts[T](self, kind: type[T]) -> list[T]:
        """Every spec of one type inside this one."""
        return [part for part in self.walk() if isinstance(part, kind)]


class Method(Spec):
    """A spec that is found by name: `class Square(Attack, name="square")` registers it.

    A field typed as a method takes a bare name, or a mapping with `name`, and holds that class or subclass.
    """

    kind: ClassVar[str]
    """What the registry files it under. Each base class sets it."""
    registered: ClassVar[str] = ""

    def __init_subclass__(cls, name: str = "", **options: Any) -> None:
        super().__init_subclass__(**options)

    @classmethod
    def __pydantic_init_subclass__(cls, name: str = "", **options: Any) -> None:
        cls.registered = name
        if name:
            registry.add(cls.kind, name, cls)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def name(self) -> str:
        return self.registered

    @classmethod
    def warm(cls) -> None:
        """Import whatever planning this method needs, so that the first submission does not wait for it."""

    @classmethod
    def parse(cls, value: Any, context: Any = None) -> Any:
        """The registered subclass that `value` names, with its settings."""
        if isinstance(value, cls):
            return value
        if isinstance(value, str):
            value = {"name": value}
        if not isinstance(value, dict) or not isinstance(value.get("name"), str):
            raise ValueError("should be a name, or a mapping with the key 'name'")
        found = registry.find(cls.kind, value["name"])
        if not issubclass(found, cls):
            fitting = [each.registered for each in registry.everything(cls.kind) if issubclass(each, cls)]
            raise ValueError(f"the {cls.kind} '{value['name']}' does not fit here. {suggest('', fitting)}")
        return found.model_validate(value, context=context)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        concrete = cls.registered or not cls.__module__.startswith("quintain.")  # `evaluate` needs no name.
        if concrete and handler.field_name is None:  # The class's own schema, and not that of a field.
            return handler(source)  # type: ignore[no-any-return]
        return core_schema.with_info_plain_validator_function(
            lambda value, info: cls.parse(value, info.context),
            # Left to itself, pydantic would dump only the fields of the base class.
            serialization=core_schema.any_schema(),
        )


class Entry(Method):
    """A method that a campaign file lists, and that its results are labelled with."""

    label: str | None = Field(None, min_length=1, max_length=200, exclude=True)
    """The name in results. It is no part of any cache key."""

    @property
    def title(self) -> str:
        return self.label or self.name
