"""Errors that the user can fix, and their messages. This module also loads under Python 3.9."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

DISK_FULL_MESSAGE = (
    "The disk is full, or your quota is used up. Free some space and run the same command "
    "again: finished work is kept."
)


class UserError(Exception):
    """A problem that the user can fix. It is shown as one message, without a traceback."""


def format_user_error(error: BaseException) -> str | None:
    """Return the message for `error`, or None if the user cannot fix it."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        location = f"Could not write to {error.filename}. " if error.filename else ""
        return location + DISK_FULL_MESSAGE
    return str(error) if isinstance(error, UserError) else None


def format_suggestion(value: object, choices: Iterable[object]) -> str:
    """Return a sentence that names the choice closest to `value`, or else lists all `choices`."""
    choice_by_lower_case = {str(choice).lower(): str(choice) for choice in choices}
    if matches := get_close_matches(str(value).lower(), choice_by_lower_case, n=1):
        return f"Did you mean '{choice_by_lower_case[matches[0]]}'?"
    return (
        "Choose from: " + ", ".join(choice_by_lower_case.values()) + "."
        if choice_by_lower_case
        else ""
    )


def raise_problems(problems: Sequence[str], path: Path) -> None:
    """Raise one UserError that lists all `problems` found in the file `path`, if there are any."""
    if len(problems) == 1:
        raise UserError(f"{path}: {problems[0]}")
    if problems:
        bullets = "".join(f"\n  - {problem}" for problem in problems)
        raise UserError(f"{path} has {len(problems)} problems:{bullets}")
