import json
import shutil

import httpx2
import numpy as np
import pytest
import torch
from datasets import Dataset
from scipy.stats import beta, betabinom
from transformers import AutoModelForCausalLM

from hf_bis import (
    InputError,
    PRMTrainer,
    PRMTrainingArguments,
    Problem,
    ProcessRewardModel,
    RemoteRewardModel,
    annotate,
    load_problems,
    rank_scores,
    rerank,
    solve,
    solve_many,
)
from hf_bis.data.step_scores import UncertainScores
from hf_bis.modeling.beta_binomial import summed_count_loss
from tests.samples import (
    Counting,
    as_dataset,
    computed_tokens,
    counting_problems,
    flat,
    served,
    training_rows,
    write_jsonl,
)
from tests.training.updates import SGD, with_counts

ROWS = with_counts(training_rows(4, 3, images=lambda _: 0))
CANDIDATES = [["One.", "Two."], ["Three."], []]


def spreads(scores):
    return flat(each.uncertainties for each in scores)


def trainer_of(model, folder, rows=ROWS, **options):
    options = {"learning_rate": 1e-2, "save_strategy": "no", "disable_tqdm": True} | options
    return PRMTrainer(model, PRMTrainingArguments(str(folder), **options), as_dataset(rows), as_dataset(ROWS[:6]))


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    model, folder = tiny("llama", head="beta-binomial"), tmp_path_factory.mktemp("beta")
    trainer = trainer_of(model, folder, rollouts_per_update=4, learning_rate=1e-3)
    trainer.train()
    trainer.save_model()
    trainer.create_model_card()
    return model, folder


def test_the_loss_is_scipys_likelihood():
    rng = np.random.default_rng(0)
    log_odds, concentration, samples = rng.normal(0, 4, 500), 10 ** rng.uniform(-2, 2, 500), rng.integers(1, 65, 500)
    successes, mean = rng.integers(0, samples + 1), 1 / (1 + np.exp(-log_odds))
    expected = -betabinom.logpmf(successes, samples, mean * concentration, (1 - mean) * concentration)
    for dtype, tolerance in ((torch.float64, 1e-8), (torch.float32, 3e-4)):
        arguments = [torch.tensor(each, dtype=dtype) for each in (log_odds, concentration, np.c_[successes, samples])]
        found = [float(summed_count_loss(*(each[at : at + 1] for each in arguments), 0)) for at in range(500)]
        assert found == pytest.approx(expected, abs=tolerance)


def test_the_penalty_trains_only_the_concentration_and_extremes_stay_finite():
    counts, gradients = torch.tensor([[3.0, 4], [0, 16], [16, 16], [np.nan, np.nan]]), []
    for weight in (0, 0.05):
        inputs = [torch.tensor(each, requires_grad=True) for each in ([0.0, 200, -200, 1], [4.0, 1e-3, 1e3, 4])]
        gradients.append(torch.stack(torch.autograd.grad(summed_count_loss(*inputs, counts, weight), inputs)))
    assert gradients[1].isfinite().all() and not gradients[1][:, 3].any()
    assert torch.equal(gradients[0][0], gradients[1][0])
    assert float((gradients[1] - gradients[0])[1, 0]) == pytest.approx(0.05 * 0.25, abs=1e-6)


def test_the_trainers_loss_is_scipys_on_the_scores_and_uncertainties_that_users_get(trained, tmp_path):
    model, losses = ProcessRewardModel.from_pretrained(trained[1]), []
    for row in ROWS:
        (scores,) = model.score(row["question"], [row["steps"]])
        for mean, spread, share, samples in zip(
            scores, scores.uncertainties, row["mc_scores"], row["mc_samples"], strict=True
        ):
            total = mean * (1 - mean) / spread**2 - 1
            assert beta.std(mean * total, (1 - mean) * total) == pytest.approx(spread) and total != pytest.approx(4)
            count = samples or 1
            losses.append(-betabinom.logpmf(round(share * count), count, mean * total, (1 - mean) * total))
    output = trainer_of(model, tmp_path, **SGD, evidence_weight=0, token_budget=80).train()
    assert output.training_loss == pytest.approx(np.mean(losses), abs=1e-4)
    assert 0 in flat(row["mc_samples"] for row in ROWS)


def test_it_starts_from_the_yes_no_scores_at_a_concentration_of_4(tiny, saved_model):
    plain, new = (
        ProcessRewardModel.from_pretrained(saved_model),
        ProcessRewardModel.from_backbone(saved_model, head="beta-binomial"),
    )
    means, scores = np.array(flat(plain.score("Q?", CANDIDATES))), new.score("Q?", CANDIDATES)
    assert flat(scores) == pytest.approx(means) and spreads(scores) == pytest.approx(np.sqrt(means * (1 - means) / 5))
    assert tiny("llama").settings.head == "yes-no"


def test_it_learns_which_steps_vary(tiny, tmp_path):
    """Both kinds succeed half of the time. One always about half, the other always or never."""
    kinds = {"Steady.": [0.5, 0.5], "Erratic.": [0.0, 1.0]}
    rows = [
        ROWS[0] | {"steps": [step], "mc_scores": [shares[n % 2]], "mc_samples": [16]}
        for step, shares in kinds.items()
        for n in range(8)
    ]
    trainer_of(model := tiny("llama", head="beta-binomial"), tmp_path, rows, max_steps=40, learning_rate=1e-3).train()
    steady, erratic = model.score(ROWS[0]["question"], [["Steady."], ["Erratic."]])
    assert [*steady, *erratic] == pytest.approx([0.5, 0.5], abs=0.1)
    assert steady.uncertainties[0] < 0.2 < 0.4 < erratic.uncertainties[0]


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        (training_rows(2, 2, lambda _: 0), {}, "Row 0 of the dataset has no mc_samples"),
        ([*ROWS[:2], ROWS[2] | {"mc_samples": None}], {}, "Row 2"),
        ([row | {"mc_samples": [0] * len(row["steps"])} for row in ROWS], {}, "all mc_samples are 0"),
        (ROWS, {"labels": "soft"}, "leave labels out"),
    ],
)
def test_data_without_counts_is_refused(tiny, rows, options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        trainer_of(tiny("llama", head="beta-binomial"), tmp_path, rows, **options)


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl"])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_resuming_and_the_best_checkpoint_bring_the_head_back(tiny, family, lora_rank, tmp_path):
    options = {
        "lora_rank": lora_rank,
        "rollouts_per_update": 4,
        "save_strategy": "steps",
        "save_steps": 1,
        "save_total_limit": 5,
    }

    def run(name, resume=None, head="beta-binomial", **more):
        trainer = trainer_of(tiny(family, head=head), tmp_path / name, **options | more)
        trainer.train(resume and str(tmp_path / "unbroken" / resume))
        trainer.save_model()
        return ProcessRewardModel.from_pretrained(tmp_path / name).score("Q?", CANDIDATES), trainer.state

    (unbroken, _), (resumed, _) = run("unbroken"), run("resumed", "checkpoint-2")
    assert [*flat(resumed), *spreads(resumed)] == pytest.approx([*flat(unbroken), *spreads(unbroken)], abs=1e-6)
    with pytest.raises(InputError, match="other head"):
        run("other", "checkpoint-2", head="yes-no")
    for greater in (True, False):
        best, state = run(
            f"best-{greater}",
            eval_strategy="steps",
            eval_steps=1,
            load_best_model_at_end=True,
            greater_is_better=greater,
        )
        expected = ProcessRewardModel.from_pretrained(state.best_model_checkpoint).score("Q?", CANDIDATES)
        assert spreads(best) == pytest.approx(spreads(expected), abs=1e-6)


def test_the_checkpoint_is_stock_with_a_file_more_and_the_card_says_so(trained, tiny, tmp_path):
    model, folder = trained[0], shutil.copytree(trained[1], tmp_path / "copy")
    assert not any(AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1].values())
    assert "Beta-Binomial" in (folder / "README.md").read_text()
    assert ProcessRewardModel.from_pretrained(folder).fingerprint == model.fingerprint
    (folder / "prm_head.safetensors").unlink()
    with pytest.raises(InputError, match=r"lacks prm_head\.safetensors"):
        ProcessRewardModel.from_pretrained(folder)
    model.save_pretrained(folder)
    tiny("llama").save_pretrained(folder)
    assert not (folder / "prm_head.safetensors").exists()


def test_uncertainties_come_through_every_way_of_scoring(trained, tmp_path):
    model, problem = trained[0], Problem("Q?", CANDIDATES, answer=1)
    expected = spreads(model.score("Q?", CANDIDATES))
    rerank(model, [problem], tmp_path)
    column = Dataset.from_list([{"question": "Q?", "candidates": CANDIDATES}]).map(model.add_scores)[0]
    with served(model) as url:
        for found in (
            spreads(RemoteRewardModel(url).score("Q?", CANDIDATES)),
            spreads(model.incremental("Q?").score(CANDIDATES)),
            spreads(sorted(model.rank("Q?", CANDIDATES, top_k=2), key=lambda each: each.index)),
            spreads(load_problems(tmp_path / "scores.jsonl")[0].step_scores),
            flat(column["step_uncertainties"]),
        ):
            assert found == pytest.approx(expected, abs=1e-5)
        results = httpx2.post(
            f"{url}/v1/rerank", json={"query": "Q?", "documents": CANDIDATES[:2], "discount": 0.5}
        ).json()
    ranking = model.rank("Q?", CANDIDATES[:2], discount=0.5)
    assert [each["relevance_score"] for each in results["results"]] == pytest.approx([each.score for each in ranking])
    assert "+-" in repr(ranking) and json.loads(ranking.to_json())[0]["uncertainties"]
    for policy in (Counting(), Counting(fails_at=0)):
        (solution,) = solve_many(counting_problems(1), policy, model, tmp_path / "solved", discount=0.3, n=3).solutions
        assert len(solution.step_scores.uncertainties) == 4


def test_a_discount_prefers_the_surer_candidate(cli, tmp_path):
    scores = [UncertainScores([0.8, 0.9], [0.3, 0.3]), UncertainScores([0.8], [0.02])]
    assert [rank_scores(scores, discount=each)[0].index for each in (0, 0.5)] == [0, 1]
    assert rank_scores(scores, discount=0.5)[1].score == pytest.approx(0.7)
    assert rerank(None, [Problem("Q?", [["a", "1"], ["2"]], answer=2, step_scores=scores)], discount=0.5).accuracy == 1
    row = {"question": "Q?", "candidates": [["a", "1"], ["2"]], "step_scores": scores}
    write_jsonl(tmp_path / "a.jsonl", [row | {"step_uncertainties": [each.uncertainties for each in scores]}])
    assert json.loads(cli("rerank", "a.jsonl", "--discount", 0.5).stdout)["choice"] == 1
    assert (
        "beta-binomial" in cli("rerank", write_jsonl(tmp_path / "b.jsonl", [row]), "--discount", 0.5, fails=True).output
    )


def test_a_discount_is_refused_before_any_work_where_there_is_no_uncertainty(saved_model):
    with pytest.raises(InputError, match="beta-binomial"):
        solve("Q?", Counting(fails_at=0), saved_model, discount=0.3)


@pytest.mark.parametrize(
    ("score", "spread", "plain", "discounting"), [(0.95, 0.01, 1, 1), (0.95, 0.3, 1, 2), (0.51, 0.01, 5, 5)]
)
def test_adaptive_samples_more_where_the_model_is_unsure(score, spread, plain, discounting):
    class Fixed:
        def score(self, question, candidates, *, images=None):
            return [UncertainScores([score] * len(each), [spread] * len(each)) for each in candidates]

    assert [len(solve("Q?", Counting(0), Fixed(), discount=each).candidates) for each in (0, 0.5)] == [
        plain,
        discounting,
    ]


def test_adaptive_stops_once_its_leader_is_surely_ahead():
    class Fixed:
        def score(self, question, candidates, *, images=None):
            return [
                UncertainScores([0.1 if "Slip" in str(each) else 0.6] * 4, [self.spread] * 4) for each in candidates
            ]

    spent = []
    for Fixed.spread in (0.01, 0.45):
        spent.append(
            solve_many(counting_problems(30), Counting(0.4), Fixed(), discount=0.6, good_enough=1).generated_tokens
        )
    assert spent[0] < 0.6 * spent[1]


def test_the_command_trains_on_early_stopped_counts(cli, backbone_folder, tmp_path):
    annotate(counting_problems(4), Counting(), tmp_path / "run", method="fast")
    cli(
        "train",
        "--backbone",
        backbone_folder("llama"),
        "--dataset",
        "run",
        "--head",
        "beta-binomial",
        "--output-dir",
        "out",
    )
    assert ProcessRewardModel.from_pretrained("out").has_uncertainty


def test_another_models_uncertainties_do_not_stay_beside_new_scores(trained, tiny):
    rows = Dataset.from_list([{"question": "Q?", "candidates": CANDIDATES[:2]}]).map(trained[0].add_scores)
    for batched in (False, True):
        assert rows.map(tiny("llama").add_scores, batched=batched)[0]["step_uncertainties"] is None


def test_top_k_stops_early_with_a_discount_and_keeps_the_uncertainties(tiny):
    model = tiny("llama", head="beta-binomial")
    model.head.prm_weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    solutions = [[[f"{n} and {step} {at}." * 6 for step in range(8)] for n in range(16)] for at in range(10)]
    problems, counts = [Problem("Q?", each) for each in solutions], computed_tokens(model)
    whole = [each[0] for each in model.rank_many(problems, rule="min", discount=2)]
    everything = sum(counts)
    top = flat(model.rank_many(problems, rule="min", discount=2, top_k=1))
    assert [each.index for each in top] == [each.index for each in whole]
    assert spreads(top) == pytest.approx(spreads(whole), abs=1e-5) and sum(counts) < 2 * everything
