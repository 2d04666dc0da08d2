"""The engine on CUDA, on random-weight models and with no network."""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from chunk_trl import CURLoRAConfig
from tests.chunk_runs import AfterStep, assert_same_bits, make_rows, make_trainer, reference_steps, weights_of
from tests.tiny import save_tiny, tiny_model

ON_GPU = torch.cuda.is_available()
AT_FULL_SIZE = ON_GPU and torch.cuda.get_device_name() != "rehearsal card"  # which computes at a CPU's speed
SIZES = dict(hidden_size=64, intermediate_size=128)


def on_host(model):
    return {name: value.cpu() for name, value in weights_of(model).items()}


def train(model, folder, *, gpu=True, parts=None, **settings):
    trainer = make_trainer(model, folder, parts=parts, use_cpu=not (gpu and ON_GPU), logging_steps=1, **settings)
    trainer.train()
    assert next(trainer.model.parameters()).is_cuda == (gpu and ON_GPU)
    return trainer


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize("family", ["llama", "llama_tied", "gemma2"])
def test_updates_with_trls_triton_head_equal_autograd_on_the_cpu(tmp_path, family):
    if ON_GPU:
        from trl.kernels.chunked_logprob import _use_triton

        assert _use_triton(torch.device("cuda")), "TRL's Triton head is not in use; install triton"
    steps = AfterStep(on_host)
    settings = dict(optim="sgd", learning_rate=0.5, max_grad_norm=0, chunk_num=7, max_steps=7)
    trainer = train(tiny_model(family, **SIZES), tmp_path, parts={"callbacks": [steps]}, **settings)
    wanted = [weights for weights, _ in reference_steps(tiny_model(family, **SIZES), trainer, torch.optim.SGD)]
    torch.testing.assert_close(steps.seen, wanted, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "flag"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_half_precision_gradients_are_near_the_fp32_ones(tmp_path, dtype, flag):
    settings = dict(chunk_num=4, chunk_assist_rank=4, max_steps=12, learning_rate=1e-6, rows=make_rows(2))
    full = logged(train(tiny_model(**SIZES), tmp_path, **settings), "grad_norm")
    half = train(tiny_model(**SIZES).to(dtype), tmp_path, **settings, **{flag: ON_GPU})
    # A step that fp16's loss scale skipped is tried again on the same chunk.
    norms = [norm for norm in logged(half, "grad_norm") if norm < float("inf")]
    assert norms[:4] == pytest.approx(full[:4], rel=0.05)
    assert half.chunk_coverage == 1


@pytest.mark.parametrize("state", ["cpu", "disk"])
def test_prefetching_on_a_side_stream_changes_no_bit(tmp_path, state):
    results = []
    for prefetch in (True, False):
        sizes = dict(hidden_size=512, intermediate_size=1024) if AT_FULL_SIZE else SIZES  # copies that can overlap
        model = tiny_model(**sizes).bfloat16()
        model.set_attn_implementation("eager")  # the fused kernels' backward passes do not repeat to the bit
        settings = dict(chunk_num=3, chunk_update_interval=1, max_steps=12, chunk_assist_rank=4, learning_rate=1e-4)
        train(model, tmp_path, chunk_state=state, enable_chunk_prefetch=prefetch, **settings)
        results.append(on_host(model))
    assert_same_bits(*results)


def test_curlora_learns_on_a_four_bit_base(tmp_path):
    pytest.importorskip("bitsandbytes")
    model = AutoModelForCausalLM.from_pretrained(
        save_tiny(tmp_path / "base", **SIZES),
        quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        device_map={"": 0 if ON_GPU else "cpu"},
        use_kernels=False,
    )
    parts = {"peft_config": CURLoRAConfig(r=16, task_type="CAUSAL_LM")}
    trainer = train(model, tmp_path, parts=parts, rows=make_rows(2), max_steps=20, learning_rate=1e-3)
    assert logged(trainer, "loss")[-1] < 0.97 * logged(trainer, "loss")[0]
    assert {weight.dtype for weight in trainer.model.parameters() if weight.requires_grad} == {torch.float32}


def test_the_gpu_follows_the_cpu_with_the_assist_and_a_store(tmp_path):
    settings = dict(chunk_num=4, chunk_assist_rank=4, chunk_state="cpu", max_steps=12, adam_epsilon=1e-4)
    cpu, gpu = (
        train(tiny_model("llama_tied", **SIZES), tmp_path, gpu=gpu, learning_rate=1e-3, **settings)
        for gpu in (False, True)
    )
    assert logged(gpu, "loss") == pytest.approx(logged(cpu, "loss"), abs=1e-3)
    torch.testing.assert_close(on_host(gpu.model), on_host(cpu.model), atol=1e-4, rtol=0)
