"""The exceptions for invalid input, and helpers for their messages."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Result = TypeVar("Result")


class InputError(ValueError):
    """Invalid data or settings. The message names the file or key, the cause and the remedy."""


class DataErrors(InputError):
    """Every problem that was found in a data set, in one message.

    Args:
        problems: One message for each problem.
        max_shown: The number of messages to list; None lists all.
    """

    def __init__(self, problems: list[str], max_shown: int | None = 20) -> None:
        super().__init__(problems, max_shown)
        self.problems, self.max_shown = problems, max_shown

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = [f"- {problem}" for problem in self.problems[: self.max_shown]]
        if len(lines) < len(self.problems):
            lines.append("`convformer check` with the same settings lists the rest.")
        return "\n".join([f"The data has {len(self.problems)} problems:", *lines])


def summarize_exception(error: BaseException) -> str:
    """The start of a library's exception message, on one line."""
    return " ".join(str(error).split())[:300]


def suggest_nearest(name: str, valid_names: Iterable[str]) -> str:
    """A space and a sentence that names the most similar valid name; empty if there is none."""
    matches = difflib.get_close_matches(name, list(valid_names), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def catch_input_error(function: Callable[..., Result], *arguments: Any) -> Result | InputError:
    """Return `function(*arguments)`, or the `InputError` that it raised. Others propagate."""
    try:
        return function(*arguments)
    except InputError as error:
        return error
