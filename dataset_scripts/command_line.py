"""The options that every dataset script takes."""

import argparse
from pathlib import Path


def parse(description: str | None, source: str, revision: str | None = None) -> argparse.Namespace:
    """Read the command line. `private` is None unless the user asked for a public repo."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--source", default=source, help="Hub id or local copy (default: %(default)s)")
    parser.add_argument("--revision", default=revision)
    parser.add_argument("--output", type=Path, required=True, help="folder to build in")
    parser.add_argument("--push-to-hub", metavar="REPO", help="also publish to this repo, privately if it is new")
    parser.add_argument("--public", dest="private", action="store_false", default=None)
    parser.add_argument("--no-embed-images", dest="embed_images", action="store_false", help="push only image paths")
    return parser.parse_args()
