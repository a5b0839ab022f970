"""What request bodies have in common."""

import re
from typing import Annotated, Any

from fastapi import Query
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

_ESCAPES = re.compile(rb"(?i)\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})")


def read_json(raw: bytes) -> Any:
    """Half of a surrogate pair, which JavaScript leaves where it cuts a string, becomes U+FFFD."""
    try:
        return from_json(raw, allow_inf_nan=False)
    except ValueError:
        return from_json(_ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], raw), allow_inf_nan=False)


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("is blank")
    return text


Text = Annotated[str, AfterValidator(_not_blank)]
Name = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(_not_blank)]
PageSize = Annotated[int, Query(ge=1, le=1000)]


class Body(BaseModel):
    """As in OpenAI's API, null stands for the default."""

    model_config = ConfigDict(strict=True, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def or_bare_text(document: Any) -> BeforeValidator:
    """Lets a string stand for a document with that text."""
    return BeforeValidator(
        lambda data: {"text": data} if isinstance(data, str) else data, json_schema_input_type=document | str
    )
