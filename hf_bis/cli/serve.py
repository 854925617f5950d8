"""`hf-bis serve`."""

import signal
from pathlib import Path
from typing import Any

import click

from hf_bis.cli.models import loading_of, model_options
from hf_bis.errors import require_extra
from hf_bis.serving.limits import API_KEY_VARIABLE, Limits

_COUNT = click.IntRange(1)


@click.command()
@click.argument("model")
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs a key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option("--api-key", metavar="KEY", envvar=API_KEY_VARIABLE, show_envvar=True, help="What clients must send.")
@click.option("--max-body-mib", type=_COUNT, default=Limits.body_mib, help="A larger request gets 413.")
@click.option("--max-images", type=click.IntRange(0), default=Limits.images, help="More in a request get 422.")
@click.option("--max-candidates", type=_COUNT, default=Limits.candidates, help="More in a request get 422.")
@click.option("--max-queue", type=_COUNT, default=Limits.queue, help="More requests at a time get 503.")
@model_options
def serve(model: str, host: str, port: int, api_key: str | None, **options: Any) -> None:
    """Serve a reward model at /v1/rerank. Other commands then take its URL as their MODEL."""
    require_extra("serve")
    from hf_bis.images.inputs import public_url
    from hf_bis.serving.app import make_app
    from hf_bis.serving.listening import bound_socket, server_for, url_of
    from hf_bis.serving.opening import as_scorer, loaded

    api_key = api_key and api_key.strip()
    limits = Limits(*(options[f"max_{name}"] for name in ("body_mib", "images", "candidates", "queue")))
    # Clients see the name, and a folder's path is none of their business.
    name = Path(model).expanduser().resolve().name if Path(model).expanduser().is_dir() else public_url(model) or model
    with bound_socket(host, port, api_key) as listener:
        scorer = loaded(as_scorer(model, **loading_of(options)))
        server = server_for(make_app(scorer, name=name, api_key=api_key, limits=limits))
        # uvicorn raises the signal again once it has stopped, which would count as a failure.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        listener.listen()
        click.echo(f"Serving {name} at {url_of(listener)}", err=True)
        server.run([listener])
