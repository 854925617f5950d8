"""Cards: marked sections that a push rewrites, inside text that belongs to the repo's owner."""

import re
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_bis.errors import printable
from hf_bis.version import __version__

# An underscore inside a word is the one piece of markup that Markdown leaves alone.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#!{}@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def as_markdown_text(value: object) -> str:
    """Text that Markdown shows as it is."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", printable(str(value)))


class _Markdown(str):
    """Text that a template has rendered, or whose characters have been validated."""

    __slots__ = ()


_TEMPLATES = Environment(
    loader=PackageLoader("hf_bis", "."),
    undefined=StrictUndefined,
    finalize=lambda value: value if isinstance(value, _Markdown) else as_markdown_text(value),
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["markdown"] = _Markdown


def render_section(template: str, **values: Any) -> str:
    """Fill in a template, named by its path in the package. Values are escaped unless it marks them as `markdown`."""
    return _TEMPLATES.get_template(template).render(version=__version__, **values)


def with_section(body: str, key: str, section: str) -> str:
    """The card's text with the section `key` replaced, or added before the citation."""
    start, end = f"<!-- hf_bis:start {key} -->", f"<!-- hf_bis:end {key} -->"
    block = f"{start}\n{section.strip()}\n{end}"
    before, started, rest = body.partition(start)
    _, ended, after = rest.partition(end)
    if started and ended:
        return before + block + after
    # With its end marker deleted, where the old section stops and the owner's text starts is unknown: keep both.
    before, citation, after = body.replace(start, "").partition("<!-- hf_bis:start citation -->")
    return f"{before.rstrip()}\n\n{block}\n\n{citation}{after}".lstrip()


def join_card(header: dict[str, Any], body: str, tags: list[str]) -> str:
    """A whole README from its YAML header and its text, with our tags and the citation."""
    own = header.get("tags") or []
    header["tags"] = list(dict.fromkeys([*([own] if isinstance(own, str) else own), *tags]))
    body = with_section(body, "citation", render_section("io/templates/citation.md"))
    return f"---\n{yaml.safe_dump(header, sort_keys=False, allow_unicode=True)}---\n{body.rstrip()}\n"
