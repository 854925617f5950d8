"""The errors that a user can fix. The command line prints these without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pickle import UnpicklingError
from typing import Literal

_EXTRAS = {
    "train": ("Training and scoring need", ("torch", "torchvision", "transformers", "accelerate", "peft")),
    "serve": ("The server needs", ("fastapi", "uvicorn", "prometheus_client")),
}


def printable(text: str) -> str:
    """The text on one line, without characters that a terminal would act on."""
    return "".join(char if char.isprintable() else " " for char in text)


class InputError(ValueError):
    """Data, a model or an argument is not what it has to be. The message says where, what and what to do."""

    def __init__(self, message: object) -> None:
        # It quotes the user's files, and a terminal would act on the control characters in them.
        super().__init__("\n".join(map(printable, str(message).split("\n"))))


class MissingFileError(InputError, FileNotFoundError):
    """A file that the input names does not exist."""


class MissingExtraError(ImportError):
    """A feature needs packages that the base install leaves out."""


def require_extra(extra: Literal["train", "serve"]) -> None:
    """Raise with the install command unless the packages of an extra are present."""
    needer, packages = _EXTRAS[extra]
    if missing := [name for name in packages if not find_spec(name)]:
        raise MissingExtraError(
            f"{needer} {', '.join(missing)}. Install the {extra} extra: "
            f'pip install "hf_bis[{extra}]", or pip install ".[{extra}]" in a clone.'
        )


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise unless the option `name` has one of the allowed values."""
    if value not in choices:
        raise InputError(f"{name} is {value!r}; choose one of {', '.join(map(str, choices))}.")


@contextmanager
def refusals_as_input_errors(doing: str) -> Iterator[None]:
    """Around a call that hands the user's settings to another library, which refuses them in many ways."""
    try:
        yield
    except (InputError, MissingExtraError):
        raise
    except (ValueError, TypeError, ImportError, AttributeError, RuntimeError, AssertionError, UnpicklingError) as error:
        raise InputError(f"Could not {doing}: {error}") from error
