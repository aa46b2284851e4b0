"""Errors, sorted by what the engine does about them."""

import contextlib
import difflib
import functools
import importlib
import importlib.metadata
import re
from collections.abc import Iterable, Iterator
from types import ModuleType

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC(ATION)?_FAILED|bad_alloc", re.IGNORECASE)
_DEVICE_FAULT = re.compile(r"CUDA|NCCL|(?i:\bcu(dnn|blas|solver|sparse|fft|rand)|unable to find an engine)")


class QuintainError(Exception):
    """A mistake that the user can mend. It is shown without a traceback and never retried."""


class SettingError(QuintainError):
    """A mistake at one key of a campaign file."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)

    def __str__(self) -> str:
        return ": ".join(self.args)


class Damaged(QuintainError):
    """An artifact is missing, or does not match its hash. What made it can make it again."""

    def __init__(self, artifact: str, message: str) -> None:
        super().__init__(artifact, message)
        self.artifact = artifact

    def __str__(self) -> str:
        return str(self.args[1])


class Lost(Exception):
    """The process behind a step died. The step is retried, and no sample is blamed."""


class Interrupted(BaseException):
    """Raised inside a step that is no longer wanted; `except Exception` does not catch it."""


@contextlib.contextmanager
def blame(key: str) -> Iterator[None]:
    """Attribute a user's mistake to a key of the campaign file, unless it already names one."""
    try:
        yield
    except SettingError:
        raise
    except QuintainError as error:
        raise SettingError(key, str(error)) from error


def out_of_memory(error: BaseException) -> bool:
    """Whether an allocator refused. Torch's CPU allocator raises a bare RuntimeError."""
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def device_failed(message: str) -> bool:
    """Whether an error's message comes from a GPU's driver or libraries, which torch reports as RuntimeErrors."""
    return bool(_DEVICE_FAULT.search(message))


def blames_sample(error: Exception) -> bool:
    """Whether a crash may be recorded against one sample, instead of failing the whole step."""
    machine = out_of_memory(error) or device_failed(str(error))
    return not machine and not isinstance(error, Lost | QuintainError | OSError)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The closing sentence of an error about an unknown name."""
    known = sorted(choices)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    if close:
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known[:30])}{', …' if len(known) > 30 else ''}."


def redact(text: str) -> str:
    """Hide the passwords of any URLs in `text`."""
    text = re.sub(r"(://[^\s:/@]*:)\S*@", r"\1***@", text)
    return re.sub(r"(?i)([?&][\w-]*(?:password|secret|token|signature)[\w-]*=)[^\s&'\"]+", r"\1***", text)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise _not_installed(str(error.name), extra) from error


@functools.cache
def require_extra(extra: str) -> None:
    """Check, without importing them, that the packages of one of Quintain's extras are there."""
    for line in importlib.metadata.requires("quintain") or ():
        wanted = re.fullmatch(r'([\w.-]+).*; extra == "(.+)"', line)
        if wanted and wanted[2] == extra and not any(importlib.metadata.distributions(name=wanted[1])):
            raise _not_installed(wanted[1], extra)


def _not_installed(package: str, extra: str) -> QuintainError:
    return QuintainError(f"{package} is not installed. In Quintain's folder, run: pip install '.[{extra}]'")
