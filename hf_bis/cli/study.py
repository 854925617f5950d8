import click


@click.command()
def study() -> None:
    pass
