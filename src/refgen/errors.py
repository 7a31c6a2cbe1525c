"""The errors that users are meant to read."""

import difflib
from collections.abc import Iterable


class RefgenError(Exception):
    """Bad input. The message names the file or setting, what is wrong with it, and the fix."""


class Terminated(KeyboardInterrupt):
    """SIGTERM stopped the work before its end."""


def require(condition: object, message: str) -> None:
    """Raise `RefgenError(message)` unless `condition` holds."""
    if not condition:
        raise RefgenError(message)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A "Did you mean" sentence with a leading space, or nothing when no choice is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__
