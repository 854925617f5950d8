"""The errors that a user can fix. The command line prints these without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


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


def require_train_extra() -> None:
    """Raise with the install command unless the packages of the `train` extra are present."""
    missing = [name for name in ("torch", "torchvision", "transformers", "accelerate", "peft") if not find_spec(name)]
    if missing:
        raise MissingExtraError(
            f"Training and scoring need {', '.join(missing)}. Install the train extra: "
            'pip install "hf_bis[train]", or pip install ".[train]" in a clone.'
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
    except (ValueError, TypeError, ImportError, AttributeError, RuntimeError, AssertionError) as error:
        raise InputError(f"Could not {doing}: {error}") from error
