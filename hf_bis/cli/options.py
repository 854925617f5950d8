"""Options that several commands share."""

import json
import pkgutil
import runpy
from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*options: Decorator) -> Decorator:
    """Several options as one decorator."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


class FunctionType(click.ParamType):
    """A function of the user's, as `file.py:name` or `module:name`."""

    name = "FILE.py:NAME"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Callable[..., Any]:
        place, _, name = value.rpartition(":")
        try:
            function = runpy.run_path(place).get(name) if place.endswith(".py") else pkgutil.resolve_name(value)
        except (OSError, ImportError, AttributeError, ValueError, SyntaxError) as error:
            self.fail(f"could not load {value}: {error}. Write it as file.py:name or module:name.", param, ctx)
        if not callable(function):
            self.fail(f"{value} is not a function. Write it as file.py:name or module:name.", param, ctx)
        return function


def column_map(pairs: tuple[str, ...] | list[str]) -> dict[str, str]:
    """`NAME=COLUMN` pairs as a mapping."""
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise click.BadParameter(f"{wrong[0]!r} is not NAME=COLUMN, as in images=picture.", param_hint="--column")
    return dict(pair.split("=", 1) for pair in pairs)


def given(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove these options, and return those of them that have a value."""
    return {name: value for name in names if (value := options.pop(name)) not in (None, {})}


READING = ("images", "columns", "config_name", "split", "revision")
reading_options = together(
    click.option("--images", metavar="PATH", help="Folder or zip file of the images. By default the data's own."),
    click.option(
        "--column",
        "columns",
        metavar="NAME=COLUMN",
        multiple=True,
        callback=lambda _context, _option, pairs: column_map(pairs),
        help="Read NAME (question, images, steps, ...) from COLUMN. Repeatable; NAME= means that there is none.",
    ),
    click.option("--config", "config_name", metavar="NAME", help="Config of a Hub dataset."),
    click.option("--split", metavar="NAME", help="Split to read, or all. By default train, and test for evaluating."),
    click.option("--revision", metavar="REV", help="Branch, tag or commit of a Hub dataset."),
)


splitting_options = together(
    click.option("--on-invalid", type=click.Choice(["error", "skip"]), default="error", help="For malformed rows."),
    click.option("--separator", metavar="TEXT", help=r"Split solutions into steps here, such as '\n\n' or '\n'."),
    click.option("--splitter", type=FunctionType(), help="Your own function from a solution to its steps."),
    click.option("--keep-reasoning", is_flag=True, help="Count a <think> block among the steps."),
)


def separator_of(options: dict[str, Any]) -> Any:
    """What `split_steps` takes, from the `splitting_options`."""
    if options["splitter"] and options["separator"] is not None:
        raise click.UsageError("Give --separator or --splitter, not both.")
    return options["splitter"] or (options["separator"] and options["separator"].replace(r"\n", "\n"))


def json_object(_context: click.Context, _option: click.Parameter, text: str | None) -> dict[str, Any] | None:
    """The callback of an option that takes one."""
    try:
        value = json.loads(text) if text else None
    except ValueError as error:
        raise click.BadParameter(f"not valid JSON: {error}") from error
    if not isinstance(value, dict | None):
        raise click.BadParameter("expected a JSON object.")
    return value


def setting_flags(words: tuple[str, ...]) -> list[tuple[str, str]]:
    """The names and values in `--name value`, `--name=value` and a bare `--name`, which means true."""
    pairs, rest = [], list(words)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            raise click.UsageError(f"Expected a --flag, found {word!r}.")
        name, has_value, value = word[2:].partition("=")
        if not has_value:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
        pairs.append((name, value))
    return pairs
