"""`hf-bis train`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from hf_bis.cli.options import column_map, setting_flags


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[RECIPE.yaml] [--flag value ...]")
def train(words: tuple[str, ...]) -> None:
    """Train a process reward model.

    Each flag is also a key of the recipe file, with underscores. Flags beat the file.

    \b
    --backbone NAME            Hub id or folder of the model to start from (required)
    --dataset INPUT            rollouts, in any form that `select` reads or writes (required; repeatable)
    --output-dir DIR           where checkpoints and the model go (required)
    --images, --column, --config, --split, --revision, --on-invalid    as for `select`
    --fraction F               select this share first, with --strategy and --alpha
    --validation-fraction F    evaluate on this share of the questions
    --eval-dataset INPUT       evaluate on a benchmark, with images in --eval-images
    --lora-rank N              train a LoRA adapter
    --rollouts-per-update N    default 512
    --token-budget N           tokens in a forward pass; lower it to save memory
    --max-length N             tokens in a rollout; default 8192
    --processor-kwargs '{..}'  image settings; --model-kwargs goes to from_pretrained
    --resume-from-checkpoint true
    --push-to-hub --hub-model-id REPO

    Every other field of PRMTrainingArguments is a flag too, such as --learning-rate 1e-5. For several GPUs, run
    `torchrun --nproc-per-node 4 -m hf_bis train ...`.
    """
    path = None
    if words and not words[0].startswith("-"):
        path, words = Path(words[0]), words[1:]
    pairs = setting_flags(words)
    flags: dict = {name: value for name, value in pairs if name != "column"}
    if len(datasets := [value for name, value in pairs if name == "dataset"]) > 1:
        flags["dataset"] = datasets
    if columns := [value for name, value in pairs if name == "column"]:
        flags["columns"] = column_map(columns)
    from hf_bis.training.recipe import read_settings, run_recipe

    with redirect_stdout(sys.stderr):
        trainer = run_recipe(*read_settings(path, flags))
    if trainer.is_world_process_zero():
        for name, metrics in trainer.reward_model.settings.training.get("metrics", {}).items():
            click.echo(f"{name}: {', '.join(f'{key} {value:.4f}' for key, value in metrics.items())}")
        click.echo(f"Saved the model to {trainer.args.output_dir}")
