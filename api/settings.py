"""Settings: each is an argument, or else the environment variable `TURNKEEP_<NAME>`."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

from platformdirs import user_data_path
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, SecretStr, ValidationError

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.store.opening import is_folder


def _from_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _from_environment(names: Iterable[str]) -> dict[str, Any]:
    """A variable may be spelled in any case, and an empty one counts as not set."""
    spellings = {variable.lower(): variable for variable in os.environ}
    found = {name: os.environ.get(spellings.get(f"turnkeep_{name}", "")) for name in names}
    return {name: value for name, value in found.items() if value}


def _folder_or_secret(value: object) -> Path | SecretStr:
    if isinstance(value, SecretStr):
        return value
    if not isinstance(value, str | os.PathLike) or not isinstance(os.fspath(value), str):
        raise ValueError("expected a folder, or a postgresql:// URL")
    return Path(value) if is_folder(value) else SecretStr(os.fspath(value))


# A folder, or a database's URL, which may hold a password.
Location = Annotated[Path | SecretStr, BeforeValidator(_folder_or_secret)]
# Arguments of litellm's, as a dict or as a JSON object. They may hold keys, so they are not shown.
ModelOptions = Annotated[dict[str, Any] | None, BeforeValidator(_from_json), Field(repr=False)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    data: Location = Field(default_factory=lambda: user_data_path("turnkeep"))
    model: str | None = None
    model_url: str | None = None
    model_key: SecretStr | None = None
    model_window: int | None = Field(default=None, ge=1024)
    model_timeout_seconds: float = Field(default=120, gt=0)
    model_options: ModelOptions = None
    fallback_model: str | None = None
    fallback_model_window: int | None = Field(default=None, ge=1024)
    fallback_model_options: ModelOptions = None
    embedding_model: str | None = None
    instructions: str | None = None
    extraction_token_budget: PositiveInt | None = None

    @property
    def location(self) -> str:
        """`data`, as a store is opened with it. It is not for showing."""
        if isinstance(self.data, SecretStr):
            return self.data.get_secret_value()
        return os.path.abspath(self.data.expanduser())

    @classmethod
    def of(cls, **given: Any) -> Self:
        """An argument that is None leaves the choice to the environment."""
        chosen = {name: value for name, value in given.items() if value is not None}
        try:
            return cls(**_from_environment(cls.model_fields) | chosen)
        except ValidationError as error:
            problems = (f"{e['loc'][0]} (TURNKEEP_{str(e['loc'][0]).upper()}): {e['msg']}" for e in error.errors())
            raise InvalidArgument("; ".join(problems)) from None
