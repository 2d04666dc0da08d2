import pytest
import torch

from chunk_trl import ChunkDPOConfig, ChunkSFTConfig
from chunk_trl.errors import InputError, RunError
from chunk_trl.planner import needs
from chunk_trl.planner.choice import ASSISTED_CHUNKS
from chunk_trl.planner.trace import TraceError
from chunk_trl.trainers import planning, workload
from tests.chunk_runs import make_trainer
from tests.tiny import tiny_model


@pytest.fixture
def trainer_with(tmp_path, monkeypatch):
    """A trainer on a host with this many bytes for each of the model's weights."""

    def make(bytes_per_weight, **settings):
        model = tiny_model(hidden_size=256, intermediate_size=512)
        monkeypatch.setattr(needs, "CPU_PROCESS_BYTES", 0)
        monkeypatch.setattr(workload, "host_memory", lambda: int(bytes_per_weight * model.num_parameters()))
        return make_trainer(model, tmp_path, **{"max_steps": 100, **settings})

    return make


def test_a_small_model_is_not_traced(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "choose", None)
    assert planning.plan_chunks(make_trainer(tiny_model(), tmp_path), 10).chunk_num == 1


def test_auto_fits_the_memory_and_completes_a_cycle(trainer_with):
    trainer = trainer_with(12)
    plan = planning.plan_chunks(trainer, 100)
    assert 4 + 16 / plan.chunk_num < 0.75 * 12 < 4 + 16 / (plan.chunk_num - 2) and plan.cycle_steps <= 100
    with pytest.raises(InputError, match=f"at least {plan.chunk_num} steps"):
        planning.plan_chunks(trainer, 2)
    trainer.model.model.layers[1:].requires_grad_(False)
    assert planning.plan_chunks(trainer, 100).chunk_num < plan.chunk_num


def test_what_cannot_fit_is_refused_with_a_way_out(trainer_with):
    with pytest.raises(RunError, match=r"does not fit(.|\n)*bfloat16(.|\n)*set chunk_num"):
        trainer_with(3.9, chunk_state="reset").train()


def test_a_model_that_cannot_be_traced_gets_chunks_from_its_weights(trainer_with, monkeypatch):
    def fail(*_):
        raise TraceError

    monkeypatch.setattr(planning, "choose", fail)
    assert planning.plan_chunks(trainer_with(15), 100).chunk_num == 5


def test_a_store_that_keeps_state_lengthens_the_visit(trainer_with):
    plans = [planning.plan_chunks(trainer_with(99, chunk_num=4, chunk_state=s), 5000) for s in ("reset", "cpu", "disk")]
    assert plans[0].interval < plans[1].interval < plans[2].interval


def test_lengths_are_read_from_lists_and_tensors_too(tmp_path):
    args, rows = make_trainer(tiny_model(), tmp_path).args, [{"input_ids": torch.zeros(size)} for size in (3, 30, 9)]
    assert workload.describe_job(args, None, rows, None, 1).batch.length == 30


@pytest.mark.parametrize("attention", [None, "eager"])
def test_padding_that_trl_leaves_to_the_trainer_is_planned_as_the_trainer_settles_it(tmp_path, attention):
    model, rows = tiny_model(), [{"input_ids": [5] * 30}]
    model.set_attn_implementation(attention or "sdpa")
    trainer = make_trainer(model, tmp_path)
    for args in (ChunkDPOConfig(tmp_path), ChunkSFTConfig(tmp_path)):
        args.pad_to_multiple_of = "auto"  # as at compute capability 9 and 10
        planned = workload.describe_job(args, None, rows, None, 1, attention=attention).batch.length
    settled = type(trainer)(model, args, train_dataset=trainer.train_dataset, processing_class=trainer.processing_class)
    assert planned == settled.data_collator(rows)["input_ids"].shape[1] == (30 if attention else 128)


@pytest.mark.parametrize(
    "settings, parts, rank",
    [
        ({}, {}, "full"),
        ({"optim": "sgd"}, {}, 16),
        ({}, {"optimizer_cls_and_kwargs": (torch.optim.RMSprop, {})}, 16),
        ({"optim": "sgd", "chunk_assist_rank": "full"}, {}, "full"),
        ({"chunk_num": 1}, {}, 0),
    ],
)
def test_auto_takes_the_full_rank_assist_beside_adam(tmp_path, settings, parts, rank):
    trainer = make_trainer(
        tiny_model(), tmp_path, parts=parts, **{"chunk_num": 2, "chunk_assist_rank": "auto"} | settings
    )
    assert planning.plan_chunks(trainer, 10).assist_rank == rank


def test_the_steps_are_known_before_training(tmp_path):
    trainer = make_trainer(tiny_model(), tmp_path, max_steps=-1, num_train_epochs=0.6, gradient_accumulation_steps=3)
    assert planning.job_of_trainer(trainer).steps == trainer.train().global_step


def test_the_full_rank_assist_gets_many_chunks_and_as_many_tokens_a_pass_as_fit(trainer_with):
    rows = [{"input_ids": [5] * 256}] * 8
    settings = dict(rows=rows, per_device_train_batch_size=8, chunk_assist_rank="auto")
    roomy, tight = (planning.plan_chunks(trainer_with(room, chunk_num=4, **settings), 100) for room in (999, 40))
    assert roomy.batch_tokens == 2048 > tight.batch_tokens >= 256
    assert planning.plan_chunks(trainer_with(20, **settings), 3).chunk_num == ASSISTED_CHUNKS


@pytest.mark.parametrize(
    "settings", [{"chunk_depth": 0.4}, {"chunk_depth": "deep"}, {"chunk_depth": 1, "chunk_assist_rank": 0}]
)
def test_a_depth_that_cannot_be_had_is_refused(tmp_path, settings):
    with pytest.raises(InputError, match="chunk_depth"):
        ChunkSFTConfig(tmp_path, **settings)


@pytest.mark.parametrize(("rows_per_step", "steps", "wanted"), [(10, 160, 16), (10, 161, "full"), (9, 20, "full")])
def test_auto_gives_the_low_rank_assist_only_to_a_short_run_of_ordinary_batches(tmp_path, rows_per_step, steps, wanted):
    rows = [{"input_ids": [5] * 20}] * 40
    settings = dict(per_device_train_batch_size=rows_per_step, max_steps=steps, chunk_num=2, chunk_assist_rank="auto")
    trainer = make_trainer(tiny_model(), tmp_path, rows=rows, **settings)
    assert planning.plan_chunks(trainer, steps).assist_rank == wanted
    assert planning.job_of_trainer(trainer).suits_full_assist == (wanted == "full")
