import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.hub_server import HubServer

# Two test workers share two cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session", autouse=True)
def own_caches(tmp_path_factory):
    """Downloaded models stay in the user's cache; everything that tests write goes elsewhere."""
    from huggingface_hub import constants

    home = tmp_path_factory.mktemp("hf-home")
    os.environ.update(HF_HUB_CACHE=constants.HF_HUB_CACHE, HF_HOME=str(home), HF_DATASETS_CACHE=str(home / "datasets"))
    os.environ["PYTHONPATH"] = str(ROOT)
    import datasets

    datasets.config.HF_DATASETS_CACHE = home / "datasets"


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("HF_BIS_REAL_DATA"):
        pytest.skip("HF_BIS_REAL_DATA is not set")
    return Path(os.environ["HF_BIS_REAL_DATA"])


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in this process, in a scratch folder, and checks how it ends."""
    from click.testing import CliRunner

    from hf_bis.cli.main import cli

    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        result = CliRunner().invoke(cli, [str(each) for each in arguments], catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result

    return run


@pytest.fixture(scope="session")
def backbone_folder(tmp_path_factory):
    """Gives the folder of a tiny random backbone of a family."""
    from benchmarks.random_models import random_backbone

    root = tmp_path_factory.mktemp("backbones")

    def folder(family):
        if not (root / family).exists():
            for part in random_backbone(family):
                part.save_pretrained(root / family)
        return root / family

    return folder


@pytest.fixture(scope="session")
def tiny(backbone_folder):
    """Gives a fresh reward model on a tiny backbone."""
    from hf_bis import ProcessRewardModel

    return lambda family, **options: ProcessRewardModel.from_backbone(
        backbone_folder(family), **{"dtype": "float32"} | options
    )


@pytest.fixture(scope="session")
def saved_model(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "model"
    tiny("qwen2_5_vl", max_length=20_000).save_pretrained(folder)
    return folder


@pytest.fixture
def hub(tmp_path):
    """A Hub on loopback. Its clients read their settings on import, so `hub.run` starts a new process."""
    with HubServer(tmp_path / "hub-storage") as server:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "hub-home"),
            "HF_TOKEN": "hf_secretTestToken",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

        def run(code, fails=False, **changes):
            # Otherwise `datasets` asks a second host for Parquet exports.
            prelude = "import datasets; datasets.config.USE_PARQUET_EXPORT = False\n"
            command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
            result = subprocess.run(command, cwd=tmp_path, env=environment | changes, capture_output=True, text=True)
            assert (result.returncode != 0) == fails, result.stdout + result.stderr
            return result

        server.run = run
        yield server
