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

    Each flag is also a key of the recipe file, with underscores; the key of --column is columns. Flags beat the file.

    \b
    --backbone NAME            Hub id or folder of a backbone, a reward model or an adapter (required)
    --dataset INPUT            rollouts, in any form that `select` reads or writes (required; repeatable)
    --output-dir DIR           where checkpoints and the model go (required)
    --images, --column, --config, --split, --revision, --on-invalid    as for `select`
    --fraction F               select this share first, with --strategy, --alpha and --selection-seed
    --validation-fraction F    evaluate on this share of the questions
    --eval-dataset INPUT       evaluate on a benchmark, with --eval-images and --eval-split
    --preset NAME              train in a published model's format, such as visualprm
    --head beta-binomial       learn from the counts behind MC scores, and give uncertainties
    --lora-rank N              train a LoRA adapter; --peft-config '{r: 8, ..}' takes any LoRA options
    --load-in-4bit             keep the base under the adapter in 4 bits
    --rollouts-per-update N    default 512
    --token-budget N           tokens in a forward pass; by default it follows the GPU's memory
    --max-length N             tokens in a rollout; default 8192
    --processor-kwargs '{..}'  image settings; --model-kwargs goes to from_pretrained
    --attention NAME           auto, varlen, portable or plain
    --dry-run                  print the run's size, memory and disk, and load no weights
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
    # Libraries print as they load and train.
    with redirect_stdout(sys.stderr):
        from hf_bis.training.jobs import estimate_recipe, run_recipe
        from hf_bis.training.recipe import read_settings

        recipe, settings = read_settings(path, flags)
        report = (estimate_recipe if recipe.dry_run else run_recipe)(recipe, settings)
    if report:
        click.echo(report)
