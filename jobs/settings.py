"""Settings from the environment."""

import hashlib
import os
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from quintain.core.errors import QuintainError


class Settings(BaseSettings):
    """Each field is read from `QUINTAIN_<FIELD>`. Those that may hold a password stay out of `repr`."""

    model_config = SettingsConfigDict(env_prefix="QUINTAIN_", env_ignore_empty=True)

    home: Path = Path("~/.quintain")
    db_url: str = Field("", repr=False)
    artifacts: str = Field("", repr=False)
    mlflow_uri: str = Field("", repr=False, validation_alias=AliasChoices("MLFLOW_TRACKING_URI"))
    ray_address: str | None = None
    executor: Literal["ray", "inline"] = "ray"
    workers: int | None = Field(None, ge=1)
    gpu_share: float = Field(1.0, gt=0, le=1)
    model_memory: float | None = Field(None, gt=0)
    attempts: int = Field(5, ge=1)

    @classmethod
    def load(cls, **given: Any) -> "Settings":
        """The environment's settings, with any that are given here in their place."""
        if "mlflow_uri" in given:
            given["MLFLOW_TRACKING_URI"] = given.pop("mlflow_uri")
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            raise QuintainError(f"QUINTAIN_{str(first['loc'][0]).upper()}: {first['msg']}.") from None

    @model_validator(mode="after")
    def _fill_in(self) -> Self:
        """Make every location absolute, since the cluster has another working directory."""
        self.home = self.home.expanduser().resolve()
        self.db_url = _absolute(self.db_url or f"sqlite:///{self.home / 'quintain.db'}")
        self.mlflow_uri = _absolute(self.mlflow_uri or f"sqlite:///{self.home / 'mlflow.db'}")
        if "://" not in self.artifacts:
            self.artifacts = str(Path(self.artifacts or self.home / "artifacts").expanduser().resolve())
        return self

    @property
    def store_id(self) -> str:
        """Tells apart the clusters and supervisors of different databases."""
        return hashlib.sha256(self.db_url.rpartition("@")[2].encode()).hexdigest()[:8]

    def environment(self) -> dict[str, str]:
        """This process's environment, with these settings in it."""
        values = {f"QUINTAIN_{name.upper()}": "" if value is None else str(value) for name, value in self}
        values["MLFLOW_TRACKING_URI"] = values.pop("QUINTAIN_MLFLOW_URI")
        return {**os.environ, **values}


def _absolute(url: str) -> str:
    path = url.removeprefix("sqlite:///")
    return url if path == url else f"sqlite:///{Path(path).expanduser().resolve()}"
