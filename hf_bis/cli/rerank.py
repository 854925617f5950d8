import click


@click.command()
def rerank() -> None:
    pass
