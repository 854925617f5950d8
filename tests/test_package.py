import configparser
import inspect
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from benchmarks.stand_in import StandIn
from hf_bis import annotate, evaluate, rerank, select, solve_many
from hf_bis.cli.main import cli
from hf_bis.training.recipe import make_arguments, read_settings
from tests.conftest import ROOT
from tests.samples import Spotting, served, write_corpus, write_jsonl

_EXTRAS = ("torch", "transformers", "accelerate", "peft", "triton", "nvidia", "functorch", "fastapi", "uvicorn")


def test_importing_and_help_load_nothing_heavy():
    code = "import sys, hf_bis, hf_bis.cli.main; print({'torch', 'datasets', 'numpy', 'pyarrow'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_the_bounds_admit_the_torch_that_others_pin_and_cap_what_we_use_private_names_of():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    lines = (setup["options"]["install_requires"] + setup["options.extras_require"]["train"]).split()
    bounds = {each.name: each.specifier for each in map(Requirement, lines)}
    assert "2.11.0" in bounds["torch"] and "2.14.0" in bounds["torch"]
    assert not any("99" in bounds[name] for name in ("datasets", "transformers", "peft", "accelerate"))


def test_the_wheel_works_outside_the_checkout_without_torch(tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "hf_bis", source / "hf_bis", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    venv.create(environment)
    (wheel,) = (source / "dist").iterdir()
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        environment / "bin" / "python",
        "install",
        "--no-deps",
        "--no-index",
    ]
    subprocess.run([*install, wheel], check=True, capture_output=True, env={})
    # The dependencies are borrowed from this environment, without the extras and without this checkout.
    (packages,) = environment.glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(("hf_bis", "__", *_EXTRAS)) and path.suffix != ".pth":
            (packages / path.name).symlink_to(path)
    write_corpus(tmp_path / "corpus")

    def run(program, *words):
        command = [environment / "bin" / program, *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env={"HOME": str(tmp_path)})

    result = run(
        "hf-bis", "select", "corpus", "--fraction", "0.25", "--output", "subset.parquet", "--report", "report.html"
    )
    assert result.returncode == 0, result.stderr
    assert "data:image" in (tmp_path / "report.html").read_text(encoding="utf-8")
    code = "import hf_bis as b, hf_bis.io.cards as c; r = b.load_rollouts('corpus').map(b.add_bis); "
    code += "print(len(r.filter(b.bis_filter(r, 0.25))), b.vote(['1', '2', '2']).answer, "
    code += "c.render_section('io/templates/citation.md')[:2])"
    assert run("python", "-c", code).stdout == "16 2 ##\n"
    write_jsonl(tmp_path / "problems.jsonl", [{"question": "Count.", "answer": 3}])
    with StandIn() as server:
        result = run("hf-bis", "annotate", "problems.jsonl", "--policy", server.url, "--output", "run")
    assert result.returncode == 0, result.stderr
    with StandIn() as server, served(Spotting()) as model:
        result = run("hf-bis", "solve", model, "problems.jsonl", "--policy", server.url, "--output", "solved")
        assert "adaptive" in result.stdout and "best-of-N" in run("hf-bis", "rerank", model, "solved").stdout
    assert 'pip install "hf_bis[serve]"' in run("hf-bis", "serve", "model").stderr
    assert (packages / "hf_bis" / "py.typed").is_file()
    for words in (["train"], ["demo", "--output", "x"], ["study", "--output", "x"], ["rerank", "model", "corpus"]):
        refusal = run("hf-bis", *words).stderr
        assert 'pip install "hf_bis[train]"' in refusal and "Traceback" not in refusal


@pytest.mark.parametrize("path", sorted((ROOT / "model_cards").glob("*/train.yaml")), ids=lambda path: path.parent.name)
def test_recipes_are_valid(path, tmp_path):
    recipe, settings = read_settings(path, {"output-dir": str(tmp_path)})
    assert make_arguments(settings).learning_rate in (1e-5, 1e-4)
    assert recipe.backbone in (path.parent / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "function"),
    [("annotate", annotate), ("select", select), ("eval", evaluate), ("rerank", rerank), ("solve", solve_many)],
)
def test_a_command_has_the_defaults_of_its_function(command, function):
    defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    options = [each for each in cli.commands[command].params if isinstance(defaults.get(each.name), str | int | float)]
    stated = {each.name: each.default[0] if each.multiple else each.default for each in options}
    stated = {name: value for name, value in stated.items() if isinstance(value, str | int | float)}
    assert stated and stated == {name: defaults[name] for name in stated}
