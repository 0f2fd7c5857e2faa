"""What every section of a recipe is made of, and how its mistakes are reported."""

import dataclasses
import difflib
import os.path
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from .errors import RunError
from .recipes import infer_types

# Suggesting a key takes milliseconds, and a recipe may hold thousands of unknown ones.
_MAX_REPORTED_ERRORS = 50

Share = Annotated[float, Field(ge=0, le=1)]
Location = Annotated[str, Field(min_length=1), AfterValidator(os.path.expanduser)]
Arguments = Annotated[dict[str, JsonValue], BeforeValidator(infer_types)]
Model = TypeVar("Model", bound=BaseModel)


class Section(BaseModel):
    """A group of recipe keys. Unknown keys are refused, and `null` restores a key's default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        known = cls.model_fields
        return {k: v for k, v in values.items() if v is not None or k not in known}

    def refuse_unused(self, choice: str, keys_of: Mapping[str, Collection[str]]) -> None:
        """Refuse the keys that belong to other choices than this one, rather than ignore them."""
        unused = {key for keys in keys_of.values() for key in keys} - set(keys_of[choice])
        for key in sorted(unused):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} has no effect with {choice}; set it to null")


def validate(model: type[Model], values: Any, prefix: str = "") -> Model:
    """Parse `values`, or raise a RunError that names each key at fault."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        known = set(_keys(model, ""))
        problems: dict[str, str] = {}
        for problem in error.errors()[:_MAX_REPORTED_ERRORS]:
            key = _dotted(problem["loc"], known)
            if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
                *above, name = problem["loc"]
                key = f"{_dotted(tuple(above), known)}.{name}".lstrip(".")
                message = f"unknown key{_suggest_key(key, known, prefix)}"
            elif isinstance(problem["input"], dict):
                message = problem["msg"]
            else:
                message = f"{problem['msg']} (got {problem['input']!r:.200})"
            # A union reports once for each of its members; the first says enough.
            problems.setdefault(prefix + key, message.removeprefix("Value error, "))
        lines = [f"{key}: {message}" if key else message for key, message in problems.items()]
        raise RunError("\n".join(lines)) from None


def suggest(word: str, known: Collection[str]) -> str:
    """The end of an error message: the nearest known word, if any is near."""
    return "".join(f"; did you mean {m}?" for m in difflib.get_close_matches(word, known, n=1))


def _suggest_key(key: str, known: set[str], prefix: str) -> str:
    leaf = key.rpartition(".")[2]
    if key in known:
        return f"; in a file, write {leaf} on a line of its own, indented under its section"
    misplaced = [other for other in known if other.rpartition(".")[2] == leaf]
    if misplaced:
        return f"; did you mean {prefix}{min(sorted(misplaced), key=lambda k: k.count('.'))}?"
    return suggest(prefix + key, [prefix + other for other in known])


def _keys(annotation: Any, prefix: str) -> Iterator[str]:
    fields: dict[str, Any] = {}
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {name: field.annotation for name, field in annotation.model_fields.items()}
    elif dataclasses.is_dataclass(annotation):
        fields = {field.name: field.type for field in dataclasses.fields(annotation)}
    for name, inner in fields.items():
        yield prefix + name
        yield from _keys(inner, f"{prefix}{name}.")
    for member in get_args(annotation):
        yield from _keys(member, prefix)


def _dotted(location: tuple[int | str, ...], known: set[str]) -> str:
    """The known key that an error lies under, without pydantic's list indices and union tags."""
    key = ""
    for part in location:
        if (longer := f"{key}.{part}".lstrip(".")) in known:
            key = longer
    return key
