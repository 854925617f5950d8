"""The manual's snippets run as they are written, against stand-ins on the loopback Hub."""

import json
import re
import shlex

from tests.conftest import ROOT
from tests.samples import Spotting, png, raw_rows, served, visualprm_archives, write_jsonl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def stand_ins(hub, backbone_folder, tmp_path):
    hub.put("datasets/OpenGVLab/VisualPRM400K-v1.1-Raw", visualprm_archives())
    hub.put(
        "models/Qwen/Qwen2.5-VL-7B-Instruct",
        {path.name: path.read_bytes() for path in backbone_folder("qwen2_5_vl").iterdir()},
    )
    write_jsonl(tmp_path / "held-out.jsonl", [row | {"image": None} for row in raw_rows(24)])
    (tmp_path / "chart.png").write_bytes(png())


def test_python_snippets(hub, backbone_folder, tmp_path):
    stand_ins(hub, backbone_folder, tmp_path)
    pages = {page.name: "\n".join(blocks(page, "python")) for page in PAGES}
    with served(Spotting()) as url:
        pages = {name: code.replace("http://localhost:8001", url) for name, code in pages.items()}
        hub.run(f"for name, code in {pages!r}.items(): exec(compile(code, name, 'exec'), {{}})")
    assert {"datasets/me/visualprm-bis", "models/me/mprm", "models/me/mprm-copy"} <= hub.repos.keys()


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
    commands = [shlex.split(line)[1:] for line in blocks(PAGES[0], "sh")[1].replace("\\\n", "").splitlines()]
    output = hub.run(
        f"from hf_bis.cli.main import cli\nfor words in {commands!r}: cli(words, standalone_mode=False)"
    ).stdout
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
