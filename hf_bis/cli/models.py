"""The options that load a reward model and rank by it."""

from typing import Any

import click

from hf_bis.cli.options import given, together

model_options = together(
    click.option("--preset", metavar="NAME", help="Which published model a copy is, such as visualprm."),
    click.option("--model-revision", metavar="REV", help="Branch, tag or commit of the model."),
    click.option(
        "--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="By default bfloat16 on a GPU."
    ),
    click.option("--device-map", metavar="MAP", help="Such as cpu, cuda:1 or auto. By default this process's GPU."),
    click.option("--max-length", type=click.IntRange(1), help="Tokens in a candidate. By default the model's."),
)

rule_options = together(
    click.option(
        "--rule",
        type=click.Choice(["mean", "min", "last", "product", "log-odds"]),
        default="mean",
        help="How a candidate's step scores combine.",
    ),
    click.option(
        "--discount", type=click.FloatRange(0), default=0.0, help="Count step scores less by so many uncertainties."
    ),
)


def loading_of(options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `from_pretrained` among the `model_options`."""
    return given(
        options | {"revision": options["model_revision"]}, "revision", "preset", "dtype", "device_map", "max_length"
    )
