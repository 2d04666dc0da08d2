"""The full-rank assist under each engine."""

from functools import cache

import pytest
import torch

from chunk_trl.chunking.assist.choice import FULL
from chunk_trl.trainers.rates import default_learning_rate
from tests.chunk_runs import assert_same_bits
from tests.parallel import full_rank_scenarios as scenarios
from tests.parallel.processes import ENGINES, in_two_processes
from tests.parallel.scenarios import saved, train
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs_under(tmp_path_factory):
    @cache
    def runs(engine):
        folder = tmp_path_factory.mktemp(str(engine))
        if engine is None:
            return scenarios.everything(None, folder)
        return in_two_processes(scenarios.everything, engine, folder)[0]

    return runs


@pytest.fixture(params=ENGINES)
def runs(request, runs_under):
    found = runs_under(request.param)
    assert {(run["engine"], run["assist"]) for run in found.values()} == {(request.param, FULL)}
    return found


def assert_same_weights(left, right):
    torch.testing.assert_close(saved(left), saved(right), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["tied", "experts", "dpo", "turned blocks", "late blocks"])
def test_two_processes_end_where_one_does(runs, runs_under, name):
    assert_same_weights(runs[name], runs_under(None)[name])


def test_a_resume_mid_chunk_is_bit_exact(runs):
    assert_same_bits(saved(runs["resumed"]), saved(runs["tied"]))


def test_replay_ends_where_it_does_under_ddp_and_resumes_to_the_bit(runs, runs_under):
    assert_same_weights(runs["replay"], runs_under("ddp")["replay"])
    assert_same_bits(saved(runs["replay resumed"]), saved(runs["replay"]))


def test_a_gradient_that_overflows_in_one_process_is_left_out_in_all(runs, runs_under):
    assert_same_weights(runs["spoiled"], runs_under(None)["spoiled"])
    assert any(f"step {scenarios.SPOILED_STEP} was NaN" in text for text in runs["spoiled"]["warnings"])


@pytest.mark.parametrize("name", ["still sft", "still dpo"])
def test_uneven_rows_in_several_passes_keep_the_loss_and_its_gradient(runs, runs_under, name):
    assert min(runs[name]["passes"]) > 2
    for figure in ("losses", "gradient_norms"):
        assert runs[name][figure] == pytest.approx(runs_under(None)[name][figure], rel=1e-4)


@pytest.mark.parametrize("engine", ENGINES[1:])
def test_a_batch_in_several_passes_is_one_step_as_under_ddp(runs_under, engine):
    assert min(runs_under(engine)["split"]["passes"]) > 1
    assert_same_weights(runs_under(engine)["split"], runs_under("ddp")["split"])


@pytest.mark.parametrize(
    ("engine", "dtype", "precision"),
    [
        ("fsdp2", torch.bfloat16, "bf16"),
        ("fsdp2", torch.float32, "bf16"),
        ("zero3", torch.bfloat16, "bf16"),
        ("zero2", torch.float32, "fp16"),
    ],
)
def test_mixed_precision_moves_the_weights_as_fp32_does_and_resumes_to_the_bit(tmp_path, engine, dtype, precision):
    unbroken, resumed = in_two_processes(scenarios.mixed_precision, engine, tmp_path, dtype, precision)[0]
    assert_same_bits(saved(resumed), saved(unbroken))

    start = tiny_model("llama").to(dtype).state_dict()
    exact = train(tiny_model("llama").to(dtype).float(), tmp_path / "exact", **scenarios.DEFAULT)
    found, wanted = (
        torch.cat([(value - start[name]).flatten() for name, value in saved(run).items() if value.ndim > 1])
        for run in (unbroken, exact)
    )
    assert torch.cosine_similarity(found.float(), wanted, 0) > 0.95
    assert found.norm() / wanted.norm() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp2"])
def test_new_text_gets_the_rate_that_one_process_gives_it(tmp_path, engine):
    model = tiny_model()
    model.model.norm.weight.data.uniform_(0.5, 1.5)  # so it counts as trained
    model.save_pretrained(tmp_path)
    alone, _ = scenarios.default_rate(None, tmp_path)
    assert alone > 10 * default_learning_rate(model)
    found = in_two_processes(scenarios.default_rate, engine, tmp_path)
    assert found == [(pytest.approx(alone, rel=0.05), engine == "zero3")] * 2


def test_ddp_averages_joined_micro_batches_once_a_step(tmp_path):
    counts = in_two_processes(scenarios.reductions, "ddp", tmp_path)[0]
    assert counts == {"auto": {"head": 1, "slots": 1}, 0: {"head": 4, "slots": 1}}
