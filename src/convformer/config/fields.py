"""Field types. Each one's description completes the error message "<key> must be ..."."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


class Section(BaseModel):
    """A part of a config. It is immutable, converts no strings, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    def to_dict(self, *excluded_keys: str) -> dict[str, Any]:
        """The keys that were given, as plain data."""
        return self.model_dump(exclude_unset=True, exclude=set(excluded_keys))


def require_condition(condition: Any) -> AfterValidator:
    """A validator that refuses each value for which `condition(value)` is false."""

    def check_value(value: Any) -> Any:
        if not condition(value):
            raise ValueError("out of range")
        return value

    return AfterValidator(check_value)


def describe_field(description: str, **constraints: Any) -> Any:
    """A field with pydantic's `constraints`, and their description for error messages."""
    return Field(description=description, **constraints)


def describe_counts(length: int) -> Any:
    """A field for a list of `length` counts."""
    description = f"a list of {length} whole numbers from 1"
    return describe_field(description, min_length=length, max_length=length)


Count = Annotated[int, describe_field("a whole number from 1", ge=1)]
Counts = Annotated[list[Count], describe_field("a list of whole numbers from 1", min_length=1)]
Index = Annotated[int, describe_field("a whole number from 0", ge=0, lt=2**63)]
Positive = Annotated[float, describe_field("a number above 0", gt=0)]
NonNegative = Annotated[float, describe_field("a number from 0", ge=0)]
Fraction = Annotated[float, describe_field("a number from 0 to below 1", ge=0, lt=1)]
Switch = Annotated[bool, describe_field("true or false")]
AutoSwitch = Annotated[bool | Literal["auto"], describe_field("true, false or auto")]
Text = Annotated[str, describe_field("text", min_length=1)]
PathText = Annotated[str, describe_field("a path", min_length=1)]
OptionalPathText = Annotated[PathText | None, describe_field("a path, or null")]
OptionalPositive = Annotated[Positive | None, describe_field("a number above 0, or null")]
OptionalFraction = Annotated[Fraction | None, describe_field("a number from 0 to below 1, or null")]
Interval = Annotated[
    list[Positive],
    describe_field("[low, high] with 0 < low ≤ high", min_length=2, max_length=2),
    require_condition(lambda limits: limits[0] <= limits[1]),
]
