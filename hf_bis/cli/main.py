"""The `hf-bis` entry point: one clear message for a user's mistake, never a traceback."""

import os
import signal
import sys
import warnings
from typing import Any

import click

from hf_bis.cli.annotate import annotate
from hf_bis.cli.demo import demo
from hf_bis.cli.evaluate import evaluate
from hf_bis.cli.rerank import rerank
from hf_bis.cli.select import select
from hf_bis.cli.serve import serve
from hf_bis.cli.solve import solve
from hf_bis.cli.study import study
from hf_bis.cli.train import train
from hf_bis.errors import InputError, MissingExtraError
from hf_bis.version import __version__

# Network failures and full disks surface as these libraries' own errors, which are too slow to import for `--help`.
_OUTSIDE_FAULTS = ("httpx", "httpx2", "huggingface_hub", "safetensors")
_TORCH_FILE_FAULTS = ("inline_container", "iostream error")


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except Exception as error:
            outside = type(error).__module__.partition(".")[0] in _OUTSIDE_FAULTS
            if isinstance(error, RuntimeError) and any(words in str(error) for words in _TORCH_FILE_FAULTS):
                raise click.ClickException(
                    f"torch could not write or read a file; is the disk full? {error}"
                ) from error
            if outside or isinstance(error, InputError | MissingExtraError | OSError):
                raise click.ClickException(str(error) or type(error).__name__) from error
            raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="hf-bis")
def cli() -> None:
    """Curate, train and use multimodal process reward models."""


for command in (annotate, select, train, evaluate, rerank, solve, serve, study, demo):
    cli.add_command(command)


def main() -> None:
    """Run the command line."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    # Unwinding removes half-written scratch files, which the default handler would leave.
    process = os.getpid()
    signal.signal(signal.SIGTERM, lambda number, _: (sys.exit if os.getpid() == process else os._exit)(128 + number))
    cli()
