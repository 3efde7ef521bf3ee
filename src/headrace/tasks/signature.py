"""A task's arguments and result as JSON, checked by its annotations.

An enqueue is strict, as a type checker would be, since the mistake is in the caller's own code. It
also reads back what it has written, so whatever it accepts, a worker gets unchanged.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NewType, NotRequired, get_type_hints

from pydantic import ConfigDict, JsonValue, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError
from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses the standard one.

from headrace.errors import InvalidArgument
from headrace.tasks.group import Group
from headrace.tasks.round_trip import first_change

_CONFIG = ConfigDict(
    ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings", extra="forbid"
)
_AS_READ: dict[str, Any] = {"by_alias": True, "round_trip": True}
_MAX_FAULTS = 3


class Mismatch(InvalidArgument, TypeError):
    """Arguments or a result do not fit a task's annotations."""


class Signature:
    """Converts for one function."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._parameters = inspect.signature(function)
        self._names = list(self._parameters.parameters)
        self._is_all_positional = all(
            each.kind is each.POSITIONAL_OR_KEYWORD for each in self._parameters.parameters.values()
        )
        try:
            hints = get_type_hints(function, include_extras=True)
            fields = {
                each.name: _field(each, hints.get(each.name, Any))
                for each in self._parameters.parameters.values()
            }
            self.first_name = next(iter(fields), "")
            self.takes_group = hints.get(self.first_name) is Group
            self._arguments = _adapter(TypedDict(name, fields))  # type: ignore[operator]
            self._result = _adapter(hints.get("return", Any))
        except NameError as error:
            raise InvalidArgument(
                f"the annotations of task {name!r} cannot be read ({error}); they are needed at "
                "run time, so define or import that name at the top level of the module"
            ) from None
        except PydanticUserError as error:
            cause = error.message.partition(". ")[0]
            raise InvalidArgument(
                f"the annotations of task {name!r} have no form in JSON ({cause}); use plain "
                "values such as an id, dataclasses or pydantic models"
            ) from None

    def encode_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bytes:
        """Defaults are left out, so the worker's own apply."""
        try:
            given = self._by_name(args, kwargs)
            checked = self._arguments.validate_python(given, strict=True)
            body = self._arguments.dump_json(checked, warnings=False, **_AS_READ)
            arrived = self._arguments.validate_json(body)
        except (TypeError, ValidationError, PydanticSerializationError) as error:
            raise Mismatch(f"wrong arguments for task {self._name!r}: {_why(error)}") from None
        for name, value in checked.items():
            if change := first_change(value, arrived[name], name):
                raise Mismatch(
                    f"an argument of task {self._name!r} would not survive JSON: {change}; give it "
                    "an annotation that reads back as it was written, or pass an id"
                )
        return body

    def _by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """A call that gives every parameter in order is common, and `bind` is slow."""
        if not kwargs and self._is_all_positional and len(args) == len(self._names):
            return dict(zip(self._names, args, strict=True))
        return self._parameters.bind(*args, **kwargs).arguments

    def decode_arguments(self, body: bytes) -> dict[str, Any]:
        try:
            arguments: dict[str, Any] = self._arguments.validate_json(body or b"{}")
        except ValidationError as error:
            raise Mismatch(f"wrong arguments for task {self._name!r}: {_why(error)}") from None
        return arguments

    def encode_result(self, value: object) -> bytes:
        try:
            checked = self._result.validate_python(value)
            return self._result.dump_json(checked, warnings="error", **_AS_READ)
        except (ValidationError, PydanticSerializationError) as error:
            raise Mismatch(f"task {self._name!r} gave a wrong result: {_why(error)}") from None

    def decode_result(self, result: bytes) -> Any:
        try:
            return self._result.validate_json(result)
        except ValidationError as error:
            raise Mismatch(f"task {self._name!r} gave a wrong result: {_why(error)}") from None


def _field(parameter: inspect.Parameter, hint: Any) -> Any:
    """With no type to say how it is read back, only what JSON itself has would arrive unchanged."""
    if isinstance(parameter.default, FieldInfo):
        raise InvalidArgument(
            f"the default of the task parameter {parameter.name!r} is a Field; "
            "write it like `n: Annotated[int, Field(gt=0)] = 3`"
        )
    kind = JsonValue if hint is Any else hint
    return kind if parameter.default is parameter.empty else NotRequired[kind]


def _adapter(kind: Any) -> TypeAdapter[Any]:
    """Pydantic takes no configuration for a class that could have its own, so it is wrapped."""
    return TypeAdapter(NewType("Wrapped", kind), config=_CONFIG)  # type: ignore[arg-type]


def _why(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return " ".join(str(error).split())[:500]
    faults = []
    for fault in error.errors()[:_MAX_FAULTS]:
        place, text = ".".join(map(str, fault["loc"])), fault["msg"]
        if fault["type"] == "invalid-json-value":
            text = "a parameter with no annotation takes only what JSON has"
        if fault["type"] not in ("missing", "json_invalid", "extra_forbidden"):
            text += f", not {type(fault['input']).__name__}"
        faults.append(f"{place}: {text}" if place else text)
    return "; ".join(faults)
