"""What each of the two processes does. The tests do the same in one process, and compare."""

import copy
import json

import torch
from safetensors.torch import load_file
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from transformers import AutoModelForCausalLM, TrainerCallback

from chunk_trl import ChunkDPOConfig, ChunkDPOTrainer, ChunkPretrainConfig, ChunkPretrainTrainer, CURLoRAConfig, cli
from chunk_trl.models.split_weights import full_shape, local_part
from tests.chunk_runs import AfterStep, make_rows, make_trainer
from tests.parallel.processes import engine_settings
from tests.tiny import tiny_model

# A large epsilon keeps Adam from blowing up the rounding noise of gradients near zero.
RUN = dict(chunk_num=4, chunk_update_interval=2, max_steps=13, gradient_accumulation_steps=2, max_grad_norm=0.1)
RUN |= dict(learning_rate=1e-2, adam_epsilon=1e-4, weight_decay=0.1)
PLAIN = dict(RUN, chunk_state="disk", activation_checkpointing=True)
ASSISTED = dict(RUN, chunk_state="cpu", chunk_assist_rank=2, chunk_strategy="column")


class Holdings(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        weights = [weight for name, weight in model.named_parameters() if "chunk_slots" not in name]
        self.share = sum(local_part(w).numel() for w in weights) / sum(full_shape(w).numel() for w in weights)


def train(model, folder, engine=None, resume=None, parts=None, **settings):
    """With no engine, one process takes both processes' rows."""
    holdings, rows = Holdings(), {"per_device_train_batch_size": 2 if engine else 4}
    settings = {**rows, **engine_settings(engine), **settings}
    trainer, passes = make_trainer(model, folder, parts=parts, **settings), []
    trainer.add_callback(holdings)
    trainer.add_callback(AfterStep(lambda _: passes.append(trainer._passes_in_step)))
    trainer.train(resume and str(resume))
    trainer.save_model(str(folder / "final"))
    trainer.accelerator.wait_for_everyone()
    wrapped = trainer.model_wrapped
    return {
        "folder": folder / "final",
        "engine": trainer.parallel_engine,
        "wrapper": type(wrapped).__name__,
        "optimizer": type(getattr(wrapped, "optimizer", None)).__name__,
        "share": holdings.share,
        "assist": trainer.chunk_plan.assist_rank,
        "passes": passes,
        "gradient_norms": [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry],
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    }


def saved(run):
    if (adapter := run["folder"] / "adapter_model.safetensors").exists():
        return load_file(adapter)
    model, loading = AutoModelForCausalLM.from_pretrained(run["folder"], output_loading_info=True)
    assert not any(loading.values())
    return model.state_dict()


def chunked_sft(engine, folder, tied, untied):
    saving = dict(ASSISTED, save_strategy="steps", save_steps=11)
    return {
        "plain": train(untied, folder / "plain", engine, **PLAIN),
        "assisted": train(tied.pop(), folder / "assisted", engine, **ASSISTED),
        "unbroken": train(tied.pop(), folder / "saved", engine, **saving),
        "resumed": train(tied.pop(), folder / "resumed", engine, folder / "saved" / "checkpoint-11", **saving),
    }


def make_pairs():
    return [
        {
            "prompt_ids": row["input_ids"][:3],
            "chosen_ids": row["input_ids"][3:],
            "rejected_ids": row["input_ids"][:2:-1],
        }
        for row in make_rows(32)
    ]


def other_trainers(engine, folder, models):
    texts = [{"text": f"{number} and {number} make {2 * number}."} for number in range(64)]
    dpo = dict(kind=(ChunkDPOTrainer, ChunkDPOConfig), rows=make_pairs(), logging_steps=1)
    pretrain = dict(kind=(ChunkPretrainTrainer, ChunkPretrainConfig), rows=texts, max_length=16)
    chunked = dict(RUN, max_steps=4, chunk_update_interval=1, chunk_assist_rank=2)

    def adapter():
        parts = {"peft_config": CURLoRAConfig(r=4, task_type="CAUSAL_LM")}
        return dict(RUN, max_steps=3, chunk_num="auto", activation_checkpointing=True, parts=parts)

    jobs = {"dpo": chunked | dpo, "pretrain": chunked | pretrain, "curlora": adapter(), "curlora dpo": adapter() | dpo}
    if engine not in (None, "ddp", "zero3"):
        del jobs["curlora dpo"]
    return {name: train(models.pop(), folder / name, engine, **settings) for name, settings in jobs.items()}


def everything(engine, folder):
    # Made ahead, since a model that is built after a ZeRO-3 configuration starts as shards, with other random values.
    tied, untied = [tiny_model("llama_tied") for _ in range(7)], tiny_model("gpt_neox")
    return chunked_sft(engine, folder, tied, untied) | other_trainers(engine, folder, tied)


def recipe(engine, argv):
    flags = [f"--{name}={value}".removesuffix("=True") for name, value in engine_settings(engine).items()]
    return cli.main([*argv, *flags])


def one_fails(engine, folder):
    class Fail(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if args.process_index == 1:
                raise ZeroDivisionError("the second process alone")

    train(tiny_model(), folder, engine, parts={"callbacks": [Fail()]}, **ASSISTED)


def stock_json(engine, folder):
    """The form that transformers documents, with an optimizer and a scheduler of DeepSpeed's own."""
    with open(engine_settings(engine)["deepspeed"]) as preset:
        config = json.load(preset)
    config["optimizer"] = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
    config["scheduler"] = {
        "type": "WarmupLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto"),
    }
    rates = []

    class Rates(TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **_):
            rates.append([args.learning_rate, *(group["lr"] for group in optimizer.param_groups)])

    settings = dict(
        ASSISTED, deepspeed=config, learning_rate=None, warmup_steps=2, max_steps=8, bf16=True, adam_epsilon=1e-8
    )
    model = tiny_model("llama_tied").bfloat16()
    start = copy.deepcopy(model.state_dict())
    made = make_trainer(model, folder, parts={"callbacks": [Rates()]}, **settings)
    made.train()
    made.save_model()
    made.accelerator.wait_for_everyone()
    saved = load_file(folder / "model.safetensors")
    changed = {name: not torch.equal(value, start[name]) for name, value in saved.items() if value.ndim > 1}
    return rates[-1], changed, list(saved)


def gradient_traffic(engine, folder):
    """Bytes handed to all-reduce in a step, by `chunk_num`; 0 stands for dense training."""
    counted = {}

    class Count(TrainerCallback):
        def on_train_begin(self, *_, **__):
            def hook(chunk_num, bucket):
                counted[chunk_num] = counted.get(chunk_num, 0) + bucket.buffer().nbytes / 8
                return allreduce_hook(None, bucket)

            trainer.model_wrapped.register_comm_hook(chunk_num, hook)

    for chunk_num in (0, 4, 8):
        settings = dict(chunk_tuning=bool(chunk_num), chunk_num=chunk_num or 1, gradient_accumulation_steps=2)
        trainer = make_trainer(
            tiny_model("llama_tied"), folder, parts={"callbacks": [Count()]}, max_steps=8, **settings
        )
        trainer.train()
    return counted
