"""The errors that are shown without a traceback. Each message names a cause and a cure."""

import difflib
from collections.abc import Iterable


class RltrainError(Exception):
    """Something went wrong outside the program. Exit code 1."""


class UserError(RltrainError):
    """A config, flag or file is wrong. Exit code 2."""


class EnvError(RltrainError):
    """An environment crashed, hung or sent something that cannot be used."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.65):
        return f"Did you mean '{by_lowercase[nearest[0]]}'?"
    return f"The choices are: {', '.join(sorted(by_lowercase.values())) or 'none'}."


def first_line(error: BaseException) -> str:
    """Of a library's error, whose text may run to pages."""
    return str(error).strip().partition("\n")[0][:300]
