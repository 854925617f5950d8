import re
from html.parser import HTMLParser

import pytest

from hf_bis import select
from hf_bis.report.histograms import histograms
from tests.samples import raw_row, write_corpus, write_jsonl


def tags_in(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


@pytest.mark.parametrize("sources", [1, 38])
def test_the_report_is_one_offline_file(tmp_path, sources):
    selection = select(write_corpus(tmp_path / "corpus", [12] * sources), 0.5)
    selection.write_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    links = [value for _, attributes in tags_in(page) for name, value in attributes.items() if name in ("src", "href")]
    assert links and all(link.startswith("data:image/") for link in links)
    assert page.count("<svg") == (3 if sources == 1 else 3 * 39)
    assert str(tmp_path) not in page and not re.search(r"\bnan\b", page)
    for histogram in histograms(selection)[0]:
        assert (histogram.all.sum(), histogram.kept.sum()) == (12 * sources, 6 * sources)


def test_text_stays_text_and_a_missing_image_is_said_so(tmp_path):
    attack = '"><script>alert(1)</script>'
    rows = [raw_row([0.5, 0], attack, f"{attack}.png", attack, source=attack + name, id=attack) for name in "ab"]
    selection = select(write_jsonl(tmp_path / "a.jsonl", rows), 0.5)
    selection.write_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "is not available" in page
    for html in (page, selection._repr_html_()):
        assert "script" not in {tag for tag, _ in tags_in(html)} and "&lt;script&gt;" in html
