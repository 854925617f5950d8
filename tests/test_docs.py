"""The manual's snippets run as they are written, against stand-ins on the loopback Hub."""

import json
import re
import shlex

import pytest

import hf_bis
from benchmarks.stand_in import StandIn
from hf_bis.cli.main import cli
from hf_bis.cli.options import setting_flags
from hf_bis.training.recipe import read_settings
from tests.conftest import ROOT
from tests.samples import Spotting, png, raw_rows, served, visualprm_archives, write_jsonl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page, language="sh"):
    """The words after hf-bis in each line of the page's shell blocks."""
    text = "".join(blocks(page, language)).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"(?:hf-bis|-m hf_bis) ([^&\n]+)", text)]


def run_all(hub, commands):
    code = f"from hf_bis.cli.main import cli\nfor words in {commands!r}: cli(words, standalone_mode=False)"
    return hub.run(code).stdout


def stand_ins(hub, backbone_folder, tmp_path):
    hub.put("datasets/OpenGVLab/VisualPRM400K-v1.1-Raw", visualprm_archives())
    hub.put(
        "models/Qwen/Qwen2.5-VL-7B-Instruct",
        {path.name: path.read_bytes() for path in backbone_folder("qwen2_5_vl").iterdir()},
    )
    write_jsonl(tmp_path / "held-out.jsonl", [row | {"image": None} for row in raw_rows(24)])
    (tmp_path / "charts").mkdir()
    for name in ("chart.png", "charts/1.png"):
        (tmp_path / name).write_bytes(png())


def test_python_snippets(hub, backbone_folder, tmp_path):
    stand_ins(hub, backbone_folder, tmp_path)
    pages = {page.name: "\n".join(blocks(page, "python")) for page in PAGES}
    # A random policy never stops by itself.
    pages = {name: re.sub(r'(load_policy\("Qwen[^)]*)', r"\1, max_new_tokens=16", code) for name, code in pages.items()}
    with served(Spotting()) as url:
        pages = {name: code.replace("http://localhost:8001", url) for name, code in pages.items()}
        hub.run(f"for name, code in {pages!r}.items(): exec(compile(code, name, 'exec'), {{}})")
    assert {"datasets/me/visualprm-bis", "models/me/mprm", "models/me/mprm-copy"} <= hub.repos.keys()


def test_the_python_snippets_of_the_last_release(hub, backbone_folder, tmp_path):
    stand_ins(hub, backbone_folder, tmp_path)
    pages = blocks(ROOT / "tests" / "released" / "0.1.0.md", "python")
    hub.run(f"for code in {pages!r}: exec(code, {{}})")
    assert {"datasets/me/visualprm-bis", "models/me/mprm", "models/me/mprm-copy"} <= hub.repos.keys()


def test_the_readmes_first_example_prints_what_it_says(capsys):
    exec(code := blocks(PAGES[0], "python")[0], {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print.*  # (.*)", code, re.MULTILINE)


def test_the_tutorial_from_problems_to_a_served_model(hub, backbone_folder, tmp_path):
    stand_ins(hub, backbone_folder, tmp_path)
    page = ROOT / "docs" / "tutorial.md"
    shown = list(map(json.loads, blocks(page, "json")[0].splitlines()))
    for number, row in enumerate(shown):
        (tmp_path / row["image"]).write_bytes(png(number))
    for name, rows in {"problems": shown, "test": []}.items():
        more = [shown[0] | {"question": f"Count, {name} {number}.", "answer": "3"} for number in range(6)]
        write_jsonl(tmp_path / f"{name}.jsonl", [*rows, *more])
    with StandIn() as policy, served(Spotting()) as url:
        urls = {"http://localhost:8000/v1": policy.url, "http://localhost:8001": url}
        output = run_all(hub, [[urls.get(word, word) for word in words] for words in commands(page)])
    assert all(words in output for words in ("Pushed to", "Saved the model", "overall F1", "adaptive", "best-of-N"))


@pytest.mark.parametrize("page", [*PAGES, *(ROOT / "model_cards").glob("*/README.md")], ids=lambda page: page.name)
def test_every_command_has_only_options_that_exist(page):
    for name, *words in commands(page, "(?:sh|console)"):
        if name == "train":
            flags = dict(setting_flags(tuple(words[not words[0].startswith("--") :])))
            read_settings(None, {"backbone": "a", "dataset": "b", "output-dir": "c"} | flags)
        else:
            assert cli.commands[name].make_context(name, words).params


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: hf_bis\.(\w+)$", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert {*listed} == {*hf_bis.__all__} - {"__version__"}
    assert all(getattr(hf_bis, name).__doc__ for name in listed)


def test_each_command_in_the_readme_accepts_what_the_one_before_wrote(hub, backbone_folder, tmp_path):
    stand_ins(hub, backbone_folder, tmp_path)
    row = {
        "image": ["images/1.png"],
        "question": "Q?",
        "response": {"steps": ["a", "b"], "process_correctness": [1, -1]},
    }
    hub.put("datasets/OpenGVLab/VisualProcessBench", {"test.jsonl": json.dumps(row).encode(), "images/1.png": png()})
    problem = {"question": "Q?", "image_path": "chart.png", "solutions_splits": [["a"], ["b"]], "labels": [0, 1]}
    (tmp_path / "candidates.json").write_text(json.dumps([problem]))
    output = run_all(hub, commands(PAGES[0]))
    assert all(words in output for words in ("Pushed to", "Saved the model", "overall F1", "best-of-N"))


def test_links_lead_somewhere():
    for page in [*PAGES, *(ROOT / "model_cards").glob("*/README.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.is_file(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ], anchor
