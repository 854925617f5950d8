"""Builds VisualProcessBench with its images embedded, in a layout that `hf-bis eval` reads."""

from pathlib import Path

from command_line import parse
from datasets import Dataset, Image, List
from datasets.table import embed_table_storage
from huggingface_hub import dataset_info

from hf_bis import load_problems, push_dataset

if __name__ == "__main__":
    options = parse(__doc__, "OpenGVLab/VisualProcessBench")
    origin = {"path": Path(options.source).name}
    if not Path(options.source).exists():
        info = dataset_info(options.source, revision=options.revision)
        options.revision, origin = info.sha, {"repo_id": options.source, "revision": info.sha}
        origin |= {"license": info.card_data.license} if info.card_data and info.card_data.license else {}
    rows = [
        {name: getattr(problem, name) for name in ("id", "source", "question", "images", "answer")}
        | {"response": {"steps": problem.steps[0], "process_correctness": problem.step_labels[0]}}
        for problem in load_problems(options.source, revision=options.revision, split="test")
    ]
    benchmark = Dataset.from_list(rows).cast_column("images", List(Image(decode=False)))
    embedded = benchmark.with_format("arrow").map(embed_table_storage, batched=True, batch_size=100)
    embedded.with_format(None).save_to_disk(options.output / "visualprocessbench")
    if options.push_to_hub:
        settings = {"private": options.private, "embed_images": options.embed_images}
        push_dataset(benchmark, options.push_to_hub, split="test", origin=origin, **settings)
