"""Pushing to the tests' Hub on loopback: memory as the subset grows, and images in a large zip beside plain files.

python -m benchmarks.hub
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.hub_server import HubServer
from tests.samples import picture, png, raw_row, write_jsonl

_PUSH = """
import json, sys, time
import datasets, hf_bis.hub.datasets, hf_bis.report.figures
from hf_bis import select

selection = select(sys.argv[1], 1, images=sys.argv[2])
start = time.perf_counter()
selection.push_to_hub("me/subset")
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps([time.perf_counter() - start, int(peak) / 1024]))
"""


def push(folder: Path, names: list[str], images: Path) -> tuple[float, float]:
    """Seconds and peak MiB of one process that pushes a rollout per image."""
    rows = write_jsonl(folder / "rows.jsonl", [raw_row([0.5], image=name, text=name) for name in names])
    with tempfile.TemporaryDirectory(dir=folder) as storage, HubServer(Path(storage)) as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": storage, "HF_TOKEN": "hf_test", "HF_HUB_DISABLE_XET": "1"}
        environment = os.environ | settings | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", _PUSH, rows, images]
        return json.loads(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in ("large", "small"):
            (folder / part).mkdir()
        for number in range(1100):
            buffer = io.BytesIO()
            picture(number, (820, 820)).save(buffer, "PNG", compress_level=0)
            (folder / "large" / f"{number}.png").write_bytes(buffer.getvalue())
        for count in (110, 1100):
            seconds, peak = push(folder, [f"{number}.png" for number in range(count)], folder / "large")
            print(
                f"{count * len(buffer.getvalue()) / 1e9:.2f} GB of images: {seconds:.1f} s, peak {peak:.0f} MiB",
                flush=True,
            )

        names, content = [f"{number}.png" for number in range(200_000)], png()
        with zipfile.ZipFile(folder / "images.zip", "w") as archive:
            for each in names:
                archive.writestr(each, content)
        for each in names[::10]:
            (folder / "small" / each).write_bytes(content)
        plain, zipped = (push(folder, names[::10], folder / root)[0] for root in ("small", "images.zip"))
        print(f"20,000 images: {plain:.1f} s from files, {zipped:.1f} s from a zip of 200,000 ({zipped / plain:.2f}x)")


if __name__ == "__main__":
    main()
