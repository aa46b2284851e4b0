"""What every page shares: the workspace it shows, and the templates."""

import datetime
import functools
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import jinja2
from markupsafe import Markup

from quintain.core.work import Json
from quintain.db.artifacts import Artifacts
from quintain.db.database import Database
from quintain.db.history import formatting
from quintain.db.history.records import flatten
from quintain.db.history.verdicts import distinctions

STATIC = Path(__file__).with_name("static")

KNOWLEDGE = {
    "transfer": "The attacker worked on another model.",
    "oblivious": "The attacker took no account of any defense.",
    "adaptive": "The attacker knew the defense and worked around it.",
}


@dataclass(frozen=True)
class Dashboard:
    """A workspace as the pages see it."""

    database: Database
    artifacts: Artifacts
    mlflow: str | None = None
    """Where a visitor's browser finds MLflow's UI."""
    allow_cancel: bool = False

    def render(self, template: str, **values: Any) -> str:
        return render(template, **{"dashboard": self, "served": True, **values})


def render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.html").render(values)


@dataclass(frozen=True)
class Page:
    """One page of a long list."""

    everything: Sequence[Any]
    number: int
    size: int

    @property
    def start(self) -> int:
        return (self.number - 1) * self.size

    @property
    def shown(self) -> Sequence[Any]:
        return self.everything[self.start : self.start + self.size]


def mlflow_ui(uri: str) -> str:
    """A tracking server's address without its credentials, or else where `quintain mlflow ui` listens."""
    parts = urlsplit(uri)
    if parts.scheme not in ("http", "https"):
        return "http://127.0.0.1:5000"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def plotly_script() -> Path:
    """The copy of plotly.js in the Python package, which is slow to import and otherwise not needed."""
    package = importlib.util.find_spec("plotly")
    assert package and package.origin
    return Path(package.origin).parent / "package_data" / "plotly.min.js"


def _duration(span: float | datetime.timedelta | None) -> str:
    if span is None:
        return ""
    seconds = span.total_seconds() if isinstance(span, datetime.timedelta) else span
    if seconds < 90:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _local(time: datetime.datetime) -> str:
    """In the zone in which the filters and the command line read dates."""
    return f"{time.replace(tzinfo=datetime.UTC).astimezone():%Y-%m-%d %H:%M %Z}"


def _code_points(text: str) -> str:
    return " ".join(f"U+{ord(character):04X}" for character in text)


def _prose(text: str) -> Markup:
    """A message, with what it has between backticks as code."""
    parts = re.split(r"`([^`]+)`", text)
    return Markup().join(Markup("<code>{}</code>").format(part) if i % 2 else part for i, part in enumerate(parts))


def _link(path: str, query: Json) -> str:
    return f"{path}?{urlencode({key: value for key, value in query.items() if value}, doseq=True)}"


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters = formatting.text, formatting.interval, formatting.place, formatting.words, formatting.heading, flatten
    environment.filters.update(
        {each.__name__: each for each in filters},
        duration=_duration,
        local=_local,
        prose=_prose,
        code_points=_code_points,
        measure=formatting.measure,
    )
    environment.globals.update(
        number=formatting.number,
        link=_link,
        distinctions=distinctions,
        KNOWLEDGE=KNOWLEDGE,
        place_of=formatting.place_of,
    )
    return environment
