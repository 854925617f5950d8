"""The benchmarks that need a GPU at least run, and their baselines compute the right scores."""

import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks import gpu, vllm_scores
from hf_bis import Problem
from tests.samples import flat, picture


def test_the_gpu_benchmark_runs_at_a_tiny_size(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu", "--tiny", "--skip-tests", "--families", "qwen2_5_vl"])
    with pytest.raises(SystemExit, match="0"):
        gpu.main()
    output = capsys.readouterr().out
    assert all(words in output for words in ("cached prefix", "2 a question", "rollouts/s", "vLLM"))


def test_the_requests_to_vllm_ask_for_each_steps_score(tiny):
    """vLLM needs a GPU, so the stock model answers as its `SamplingParams` and `RequestOutput` are documented."""
    model, problem = tiny("qwen2_5_vl"), Problem("Q?", [["One.", "Two."], ["Three."]], [picture()])

    def answer(request, options):
        inputs = model.processor(
            text=request["prompt"], images=request["multi_modal_data"]["image"], return_tensors="pt"
        )
        logprobs = model.backbone(**inputs).logits[0].log_softmax(1).detach()
        if "logprob_token_ids" in options:
            last = {
                token: SimpleNamespace(logprob=float(logprobs[-1, token])) for token in options["logprob_token_ids"]
            }
            return SimpleNamespace(outputs=[SimpleNamespace(logprobs=[last])])
        rows, wanted = logprobs[options["prompt_logprob_start"] : -1], options["prompt_logprob_token_ids"]
        assert len(rows) == len(wanted)
        return SimpleNamespace(prompt_token_id_logprobs=rows.gather(1, torch.from_numpy(wanted)).numpy())

    def generate(requests, options, **_):
        return list(map(answer, requests, options if isinstance(options, list) else [options] * len(requests)))

    llm, expected = SimpleNamespace(generate=generate), flat(next(model.score_many([problem])))
    group = model.prompt_format.encode(problem.question, problem.steps, problem.images)
    for log_odds in (
        vllm_scores.step_by_step(llm, dict, model, [problem]),
        vllm_scores.whole_candidates(llm, dict, model, [problem], [group]),
    ):
        assert torch.tensor(log_odds).sigmoid().tolist() == pytest.approx(expected, abs=1e-4)
