"""The options that make a policy."""

from typing import TYPE_CHECKING, Any

import click

from hf_bis.cli.options import given, json_object, together

if TYPE_CHECKING:
    from hf_bis.generation.policy import Policy

policy_options = together(
    click.option(
        "--policy",
        required=True,
        multiple=True,
        metavar="URL_OR_MODEL",
        help="An OpenAI-compatible server, repeated for several; or a Hub id or folder to run here.",
    ),
    click.option("--model", metavar="NAME", help="Which of a server's models to use."),
    click.option("--api-key", metavar="KEY", help="A server's key. By default OPENAI_API_KEY, if it asks for one."),
    click.option("--instruction", metavar="TEXT", help="What follows each question, in place of ours."),
    click.option("--temperature", type=click.FloatRange(0), help="[default: 1; solving, 0.7]"),
    click.option("--top-p", type=click.FloatRange(0, 1, min_open=True), help="[default: 1; solving, 0.9]"),
    click.option("--top-k", type=click.IntRange(0), help="0 for no limit.  [default: 50; solving, 30]"),
    click.option("--max-new-tokens", type=click.IntRange(1), help="In one sample.  [default: 4096; solving, 2048]"),
    click.option(
        "--steps-in",
        type=click.Choice(["auto", "assistant", "user"]),
        default="auto",
        help="Which turn holds the steps so far.",
    ),
    click.option("--concurrency", type=click.IntRange(1), help="Requests to each server (256), or a local batch (16)."),
    click.option("--policy-kwargs", metavar="JSON", callback=json_object, help="Further arguments of load_policy."),
)


def policy_of(options: dict[str, Any]) -> "Policy":
    """Load it, and remove its options."""
    from hf_bis.generation.loading import load_policy

    names = (
        "model",
        "api_key",
        "instruction",
        "temperature",
        "top_p",
        "top_k",
        "max_new_tokens",
        "steps_in",
        "concurrency",
    )
    return load_policy(options.pop("policy"), **given(options, *names) | (options.pop("policy_kwargs") or {}))
