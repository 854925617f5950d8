"""What can be checked of the GPU path without a GPU."""

import inspect
import json
import subprocess
import sys

import pytest
import torch
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode

from hf_bis import Problem
from hf_bis.modeling.engine.packing import make_packs
from hf_bis.training.dry_run import CARDS
from tests.conftest import ROOT
from tests.modeling.test_forward import check_against_plain, problem_with
from tests.samples import flat, picture

SIGNATURE = inspect.signature(varlen.varlen_attn)


def documented_kernel(*arguments, **options):
    """`varlen_attn` needs CUDA, so a plain function with its documented meaning stands in for it."""
    SIGNATURE.bind(*arguments, **options)
    query, key, value, query_bounds, key_bounds, max_query, max_key = arguments
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (max_query, max_key) == (query_bounds.diff().max(), key_bounds.diff().max())
    # Torch would hand either of these to cuDNN, which plans for each shape.
    left, right = options["window_size"]
    assert (left, right) != (-1, -1) and (right or query_bounds is not key_bounds)
    outputs, key_sizes = [], key_bounds.diff().tolist()
    for parts in zip(
        query.split(query_bounds.diff().tolist()), key.split(key_sizes), value.split(key_sizes), strict=True
    ):
        ahead = torch.arange(len(parts[1])) - torch.arange(len(parts[1]) - len(parts[0]), len(parts[1]))[:, None]
        mask, parts = (ahead <= right) & ((-ahead <= left) | (left < 0)), [each.transpose(0, 1) for each in parts]
        output = torch.nn.functional.scaled_dot_product_attention(*parts, mask, scale=options["scale"], enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl"])
def test_the_fused_kernel_gets_the_layout_that_it_documents(tiny, family, monkeypatch):
    model, problem = tiny(family), problem_with(2)
    (expected,) = tiny(family, attention="plain").score_many([problem])
    monkeypatch.setattr(varlen, "varlen_attn", documented_kernel)
    monkeypatch.setattr("hf_bis.modeling.engine.kernels.has_fused_kernel", lambda *_: True)
    monkeypatch.setattr("hf_bis.modeling.engine.kernels.portable_attention", None)
    assert flat(next(model.score_many([problem], token_budget=100))) == pytest.approx(flat(expected), abs=1e-5)
    check_against_plain(model, [problem, problem_with(1)], 1e-4)


def test_the_towers_windows_equal_stock_attention(tiny):
    options, problem = (
        {"processor_kwargs": {"max_pixels": 300 * 300}},
        Problem("Q?", ["a"], [picture(0, (300, 200))] * 2),
    )
    models = [tiny("qwen2_5_vl", attention=each, **options) for each in ("auto", "plain")]
    for model in models:
        model.backbone.model.visual.fullatt_block_indexes = []
    assert flat(next(models[0].score_many([problem]))) == pytest.approx(flat(next(models[1].score_many([problem]))))


def test_the_portable_backward_pass_is_linear_in_the_rollouts(tiny):
    class Written(TorchDispatchMode):
        numbers = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            self.numbers += result.numel() if isinstance(result, torch.Tensor) and not operation.is_view else 0
            return result

    model, written = tiny("llama"), []
    for count in (50, 200):
        groups = [model.prompt_format.encode(f"{n:03}?", [["a" * 9], ["b" * 9]], []) for n in range(count)]
        (pack,) = make_packs(groups, model.engine.family, 10**6)
        loss = model.engine(model.backbone, pack).sum()
        with Written() as mode:
            loss.backward()
        written.append(mode.numbers)
    assert written[1] < 4.1 * written[0]


def test_a_7b_lora_on_fake_cuda_makes_one_call_a_layer_and_fits_each_card():
    command = [sys.executable, "-m", "benchmarks.fake_cuda", "--families", "qwen2_5_vl", "--json"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    found = json.loads(result.stdout.splitlines()[-1])
    *with_image, continuing = found["calls"]
    assert [each["rollouts"] for each in with_image[:2]] == [2, 8] and with_image[2]["rollouts"] > 20
    assert {(each["fused attention"], each["other attention"]) for each in with_image} == {(28 + 32, 0)}
    assert (continuing["fused attention"], continuing["other attention"]) == (28, 0)
    for each in found["memory"]:
        assert each["peak"] < each["estimate"] < 1.15 * each["peak"]
        assert each["estimate"] <= CARDS[each["card"]]
        assert (each["layers recomputed"] == 0) == (each["card"] == "80 GB") or each["card"] == "48 GB"
