"""Each curve here comes from a tiny model that is really trained to its outcome."""

import math
import random
from functools import cache
from itertools import accumulate
from tempfile import TemporaryDirectory

import pytest
from datasets import Dataset

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer
from chunk_trl.reporting.verdict import judge
from tests.tiny import tiny_model, tiny_tokenizer

SYMBOLS = 8
# Name -> rows, steps, learning rate. A row is random symbols, so no model can score below ln(SYMBOLS) on new ones.
RUNS = {
    "ample": (960, 120, 2e-2),
    "cut short": (320, 40, 3e-3),
    "few rows": (8, 100, 1e-2),
    "wild rate": (320, 40, 3.0),
    "timid rate": (320, 40, 1e-6),
}


def random_rows(count, seed):
    draw = random.Random(seed)
    return Dataset.from_dict({"input_ids": [[3 + draw.randrange(SYMBOLS) for _ in range(16)] for _ in range(count)]})


@cache
def curves(name, seed=0):
    rows, steps, rate = RUNS[name]
    with TemporaryDirectory() as folder:
        sizes = dict(
            max_steps=steps,
            learning_rate=rate,
            chunk_num=2,
            chunk_assist_rank=0,
            per_device_eval_batch_size=64,
            seed=seed,
        )
        quiet = dict(save_strategy="no", logging_strategy="no", disable_tqdm=True, activation_checkpointing=False)
        args = ChunkSFTConfig(
            folder, use_cpu=True, eval_strategy="steps", eval_steps=0.1, eval_on_start=True, **sizes, **quiet
        )
        model = tiny_model(seed=seed, hidden_size=32, intermediate_size=64, num_hidden_layers=1)
        data = dict(train_dataset=random_rows(rows, seed), eval_dataset=random_rows(64, seed + 100))
        trainer = ChunkSFTTrainer(model, args, processing_class=tiny_tokenizer(), **data)
        trainer.train()
    held_out = [(entry["step"], entry["eval_loss"]) for entry in trainer.state.log_history if "eval_loss" in entry]
    return trainer.loss_watch.curve, held_out, rate


@pytest.mark.parametrize("held_out_points", ["all", "first and last", "none"])
@pytest.mark.parametrize(
    "name, outcome",
    [
        ("ample", "converged"),
        ("cut short", "still improving"),
        ("wild rate", "diverged"),
        ("timid rate", "not learning"),
    ],
)
def test_real_runs_get_their_verdict_with_or_without_held_out_data(name, outcome, held_out_points):
    train, held_out, rate = curves(name)
    held_out = {"all": held_out, "first and last": [held_out[0], held_out[-1]], "none": []}[held_out_points]
    assert judge(train, held_out, rate).outcome == outcome


def test_the_converged_run_is_at_the_least_possible_loss_and_the_improving_one_is_not():
    assert curves("ample")[1][-1][1] == pytest.approx(math.log(SYMBOLS), rel=0.01)
    assert curves("cut short")[1][-1][1] > 1.2 * math.log(SYMBOLS)


def test_overfitting_is_dated_to_the_lowest_held_out_loss():
    train, held_out, rate = curves("few rows")
    best_step, best = min(held_out, key=lambda point: point[1])
    verdict = judge(train, held_out, rate)
    assert 0 < best_step < train[-1][0] and train[-1][1] < math.log(SYMBOLS) / 2
    assert verdict.outcome == f"overfitting since step {best_step}"
    assert f"{best:.3f}" in verdict.reason and f"--max_steps {best_step}" in verdict.advice
    assert verdict.figures["eval_loss_best"] == best


def test_overfitting_between_two_checks_is_at_least_suspected():
    train, held_out, rate = curves("few rows")
    assert "--eval_steps 0.1" in judge(train, [held_out[0], held_out[-1]], rate).advice


def test_a_run_that_recovers_from_a_spike_is_told_to_lower_its_rate():
    wild, learned = curves("wild rate")[0][:10], curves("ample")[0]
    rates = [(10 + step, 121 - step) for step, _ in learned]
    verdict = judge([*wild, *((10 + step, loss) for step, loss in learned)], [], 1e-2, rates=[(10, 0), *rates])
    assert verdict.outcome == "converged" and "spiked" in verdict.advice and "--learning_rate 0.001" in verdict.advice


def test_without_held_out_data_convergence_comes_with_a_caveat():
    train, _, rate = curves("ample")
    assert "overfitting cannot be seen" in judge(train, [], rate).advice


def test_the_advice_moves_the_rate_the_right_way():
    assert "--learning_rate 0.3" in judge(*curves("wild rate")).advice
    assert "--learning_rate 1e-05" in judge(*curves("timid rate")).advice


def test_a_run_that_learns_and_then_blows_up_has_diverged():
    learned, wild = curves("ample")[0], curves("wild rate")[0]
    assert judge([*learned, *((120 + step, loss) for step, loss in wild)], [], 1e-2).outcome == "diverged"


@pytest.mark.parametrize("steps", range(1, 12))
def test_a_few_steps_never_count_as_convergence(steps):
    assert judge(curves("ample")[0][:steps], [], 1e-2).outcome in ("still improving", "not learning")


def test_weights_that_had_no_turn_are_mentioned():
    assert "Only 50% of the weights had a turn" in judge(*curves("cut short"), coverage=0.5).advice


def test_a_last_loss_that_is_nan_has_diverged():
    train, held_out, rate = curves("ample")
    assert judge(train, [*held_out[:-1], (120, math.nan)], rate).outcome == "diverged"


def test_a_curve_that_only_the_decaying_rate_flattens_is_no_plateau():
    """This loss falls by 3% for each doubling of the summed rate, for ever."""
    rates = [(step, 201 - step) for step in range(1, 201)]
    sums = accumulate(rate for _, rate in rates)
    train = [(step, 7 * total ** math.log2(0.97)) for step, total in enumerate(sums, 1)]
    for held_out in ([], [(0, 7.0), *train[19::20]]):
        assert judge(train, held_out, 1e-3).outcome == "still improving"


def test_a_slow_steady_fall_is_no_plateau():
    train = [(step, 5 - 0.00075 * step) for step in range(1, 201)]
    constant = [(step, 1e-6) for step, _ in train]
    assert judge(train, [(0, 5.0), *train[19::20]], 1e-6, rates=constant).outcome == "still improving"


@pytest.mark.parametrize(("epochs", "seen"), [(0.09, "only 9% of its data"), (None, "part of a stream")])
def test_a_plateau_before_the_data_is_through_is_no_convergence(epochs, seen):
    verdict = judge(*curves("ample"), epochs=epochs)
    assert verdict.outcome == "still improving" and seen in verdict.reason
