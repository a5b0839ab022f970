"""What request bodies have in common."""

from typing import Annotated, Any

from fastapi import Query
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from storage.document import MAX_LABEL

Json = dict[str, Any]


def _not_blank(text: str) -> str:
    if not text or text.isspace():
        raise ValueError("is blank")
    return text


Text = Annotated[str, AfterValidator(_not_blank)]
Name = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(_not_blank)]
Salt = Annotated[str, Field(max_length=MAX_LABEL)]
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


def list_at(parsed: Any, field: str) -> list[Any]:
    """A list in a body that has not been validated yet. Validation is slow per item, so lengths are checked first."""
    found = parsed.get(field) if isinstance(parsed, dict) else None
    return found if isinstance(found, list) else []
