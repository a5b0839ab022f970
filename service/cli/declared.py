"""Makes a command's options from the fields of settings classes, so that each is declared once."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import Field, fields
from typing import Annotated, Any, TypeVar

from service.cli.options import option, size

Command = TypeVar("Command", bound=Callable[..., None])


def with_options(*classes: type[Any]) -> Callable[[Command], Command]:
    """The command gets their values in its `**` parameter."""

    def declare(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        added = [_parameter(one) for settings in classes for one in fields(settings) if one.metadata]
        command.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ |= {parameter.name: parameter.annotation for parameter in added}
        return command

    return declare


def values_for(settings: type[Any], given: Mapping[str, Any]) -> dict[str, Any]:
    own = (one for one in fields(settings) if one.metadata)
    return {one.name: tuple(given[one.name] or ()) if one.default == () else given[one.name] for one in own}


def _parameter(field: Field[Any]) -> inspect.Parameter:
    details = dict(field.metadata)
    flag, about = details.pop("flag", f"--{field.name.replace('_', '-')}"), details.pop("about")
    declared = size(flag, about) if details.get("size") else option(flag, about, **details)
    kind, default = (list[str] | None, None) if field.default == () else (field.type, field.default)
    annotation: Any = Annotated[kind, declared]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
