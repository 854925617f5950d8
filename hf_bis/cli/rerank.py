"""`hf-bis rerank`."""

from typing import Any

import click

from hf_bis.cli.models import rule_options
from hf_bis.cli.options import FunctionType
from hf_bis.cli.scoring import make_job, say_where, scoring_options, share_scoring


@click.command()
@scoring_options
@rule_options
@click.option("--grader", type=FunctionType(), help="Your own is_correct(solution, answer).")
@click.option("--key", type=FunctionType(), help="Your own function from a solution to what it votes for.")
def rerank(rule: Any, grader: Any, key: Any, **options: Any) -> None:
    """Choose the best of each problem's candidate solutions.

    DATA holds problems with a list of candidates, or one response in each row. Without MODEL, the step scores saved in
    DATA, or in an earlier run's folder, are used.
    """
    from hf_bis.judging.reranking import Reranker

    job = make_job("rerank", options)
    reranker = Reranker(job, rule, grader, key, options["report"], options["seed"], options["discount"])
    share_scoring(job)
    result = reranker.run()
    click.echo(result if result.curves or job.folder else "\n".join(each.to_json() for each in result.choices))
    say_where(job)
