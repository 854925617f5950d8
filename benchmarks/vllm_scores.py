"""Best-of-16 with vLLM, by its two ways of scoring steps that read its prefix cache. `benchmarks.gpu` starts this.

python -m benchmarks.vllm_scores MODEL_FOLDER PROBLEMS
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.plain_model import prompt
from benchmarks.timing import timed
from benchmarks.workload import make_problems
from hf_bis import Problem, ProcessRewardModel, load_image


def _request(model: ProcessRewardModel, problem: Problem, steps: list[str], images: list[Any], end: str = "") -> dict:
    text = prompt(model, problem.question, steps, len(images)) + end
    # With a name for each image, vLLM does not hash it again for every request.
    names = {"image": list(map(str, problem.images))}
    return {"prompt": text, "multi_modal_data": {"image": images}, "multi_modal_uuids": names}


def step_by_step(llm: Any, sampling: Any, model: ProcessRewardModel, problems: list[Problem]) -> list[float]:
    """One request for each step, which ends at its marker. Returns every step's log-odds."""
    yes, no, requests = model.settings.yes_id, model.settings.no_id, []
    for problem in problems:
        images = list(map(load_image, problem.images))
        requests += [
            _request(model, problem, each[: end + 1], images) for each in problem.steps for end in range(len(each))
        ]
    options = sampling(max_tokens=1, logprob_token_ids=[yes, no], detokenize=False)
    found = [result.outputs[0].logprobs[0] for result in llm.generate(requests, options, use_tqdm=False)]
    return [each[yes].logprob - each[no].logprob for each in found]


def whole_candidates(
    llm: Any, sampling: Any, model: ProcessRewardModel, problems: list[Problem], groups: list
) -> list[float]:
    """One request for each candidate, scored from its first marker on. `groups` say where the markers are."""
    requests, options, rows = [], [], []
    for problem, group in zip(problems, groups, strict=True):
        images = list(map(load_image, problem.images))
        for steps, rollout in zip(problem.steps, group.rollouts, strict=True):
            first = int(rollout.markers[0])
            wanted = np.tile([model.settings.yes_id, model.settings.no_id], (len(rollout.ids) - first, 1))
            # vLLM does not score a prompt's last token, so one more follows the last marker.
            requests.append(_request(model, problem, steps, images, end="<prm>"))
            scored = {"prompt_logprob_token_ids": wanted, "prompt_logprob_start": first}
            options.append(sampling(max_tokens=1, detokenize=False, skip_reading_prefix_cache=False, **scored))
            rows.append(rollout.markers - first)
    results = zip(llm.generate(requests, options, use_tqdm=False), rows, strict=True)
    return [float(yes - no) for result, own in results for yes, no in result.prompt_token_id_logprobs[own]]


def main(folder: str, count: str) -> None:
    from vllm import LLM, SamplingParams

    model = ProcessRewardModel.from_backbone(folder, device_map="meta")
    llm = LLM(folder, max_model_len=model.settings.max_length, limit_mm_per_prompt={"image": 1, "video": 0})
    with tempfile.TemporaryDirectory() as pictures:
        *problems, warm_up = make_problems(Path(pictures), int(count) + 1, 16)
        groups = [model.prompt_format.encode(each.question, each.steps, each.images) for each in problems]
        step_by_step(llm, SamplingParams, model, [warm_up])
        ways = {
            "one request a step": lambda: step_by_step(llm, SamplingParams, model, problems),
            "one request a candidate": lambda: whole_candidates(llm, SamplingParams, model, problems, groups),
        }
        for name, way in ways.items():
            llm.reset_prefix_cache()
            llm.reset_mm_cache()
            llm.reset_encoder_cache()
            print(f"  vLLM, {name}: {len(problems) / timed(way)[0]:.2f} problems/s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
