import random
from dataclasses import replace

import pytest
import torch
import transformers
from peft import LoraConfig
from transformers import AutoConfig

from benchmarks.memory.plan import Case, measure
from chunk_trl.planner.job import Batch, Job
from chunk_trl.planner.objective import DPO, OTHER, SFT
from chunk_trl.planner.trace import trace
from tests.tiny import tiny_model

SMALL = dict(model_type="llama", hidden_size=128, intermediate_size=384, num_hidden_layers=3, vocab_size=2048)
SMALL |= dict(num_attention_heads=4, num_key_value_heads=2)
JOB = Job(AutoConfig.for_model(**SMALL), Batch(2, 64), steps=100, tokens_per_step=128)


@pytest.mark.parametrize(
    "flags",
    [
        "--chunk_num 3 --activation_checkpointing true",
        "--chunk_tuning false --activation_checkpointing false",
        "--peft_type curlora --lora_r 16 --activation_checkpointing false",
    ],
)
def test_the_trace_is_within_five_percent_of_the_allocators_count(flags):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # kernels keep a buffer for each thread, which shows beside so small a model
    try:
        assert abs(measure(Case(SMALL, 2, 128, f"--max_steps 3 {flags}")).error) < 0.05
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("family", ["llama_tied", "gemma2", "gpt2", "opt", "mixtral"])
def test_the_weights_of_each_family_are_counted_once(family):
    model = tiny_model(family)
    peak = trace(replace(JOB, config=model.config), 2, True, on_gpu=True)
    assert peak.parts["weights"] == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert peak.parts["chunk"] >= 16 * model.num_parameters() // 2


@pytest.mark.parametrize(
    "kind, head",
    [
        ("bert", "SequenceClassification"),
        ("bert", "TokenClassification"),
        ("bert", "QuestionAnswering"),
        ("t5", "Seq2SeqLM"),
    ],
)
def test_task_heads_are_traced_with_their_own_loss(kind, head):
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=50, decoder_start_token_id=0)
    build = getattr(transformers, f"AutoModelFor{head}").from_config
    job = replace(JOB, config=AutoConfig.for_model(kind, **sizes), objective=OTHER, build=build, batch=Batch(2, 64, 8))
    assert trace(job, 2, False, on_gpu=False).parts["activations"] > 0


def test_a_larger_evaluation_can_be_the_peak():
    assert trace(replace(JOB, held_out=Batch(64, 256)), 2, True, on_gpu=True).moment == "evaluation"


def test_a_pair_costs_two_rows_and_a_reference_model_its_weights():
    one, pair = (trace(replace(JOB, objective=each), 1, False, True) for each in (SFT, DPO))
    assert pair.parts["activations"] == pytest.approx(2 * one.parts["activations"], rel=0.05)
    assert (
        trace(replace(JOB, objective=DPO, reference_model=True), 1, False, True).parts["weights"]
        == 2 * one.parts["weights"]
    )


def test_a_quantized_base_shrinks_the_linear_layers_alone():
    job = replace(JOB, adapter=LoraConfig(r=1, target_modules=["q_proj"]), dtype=torch.bfloat16)
    whole, packed = (trace(replace(job, bits=bits), 1, True, True).parts["weights"] for bits in (None, 4.5))
    linear = 3 * 128 * (128 + 64 + 64 + 128 + 3 * 384)
    assert whole - packed == pytest.approx(linear * (2 - 4.5 / 8), rel=0.01)


def test_a_trace_draws_no_random_number_of_the_run():
    before = torch.get_rng_state(), random.getstate()
    trace(replace(JOB, adapter=LoraConfig(lora_dropout=0.5)), 1, True, False)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
