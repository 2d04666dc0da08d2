"""What a run prints: the banner at the start, the progress bar, and the summary at the end."""

import sys
import textwrap
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments

from chunk_trl.criterion import Criterion
from chunk_trl.models.adapted import active_config
from chunk_trl.models.adapters.targets import describe_reach
from chunk_trl.models.adapters.untrained_tokens import describe_tokens
from chunk_trl.models.precision import cpu_has_bf16
from chunk_trl.models.towers import describe_towers
from chunk_trl.reporting.report import describe_method

_LINES_PER_RUN = 20
_WIDTH = 100


def banner(trainer: Trainer, model_name: str) -> str:
    """What the run chose. Call it once training has begun, when the steps and the chunks are known."""
    args, state, model = trainer.args, trainer.state, trainer.model
    mixed = "bf16" if args.bf16 else "fp16" if args.fp16 else None
    bits = 4 if getattr(model, "is_loaded_in_4bit", False) else 8 if getattr(model, "is_loaded_in_8bit", False) else 0
    precision = _short(model.dtype) + " weights" + (f", linear layers in {bits} bits" if bits else "")
    if args.device.type == "cpu" and model.dtype == torch.bfloat16 and not cpu_has_bf16():
        precision += ", computed in fp32"
    method = describe_method(trainer)
    if rank := getattr(active_config(model), "r", None):
        method += f", rank {rank}"
    rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    resumed = f", resuming after step {state.global_step:,}" if state.global_step else ""
    parts = {
        "adapter": describe_reach(model),
        "tokens": describe_tokens(model, trainer.processing_class),
        "towers": describe_towers(model, getattr(trainer, "train_towers", "none")),
    }
    return _table(
        {
            "model": f"{model_name} ({model.config.model_type})",
            "device": describe_device(args),
            "precision": precision + (f", {mixed} autocast" if mixed else ""),
            "method": method,
            **{name: line for name, line in parts.items() if line},
            "chunks": trainer.chunk_plan.describe() if trainer.chunk_plan else "off",
            **({"replay": trainer.replay_note} if hasattr(trainer, "replay_note") else {}),
            "steps": f"{state.max_steps:,}, of {rows} row{'s' * (rows > 1)} each{resumed}",
            "rate": f"{args.learning_rate:g}, {args.lr_scheduler_type.value} schedule, {args.optim.value}",
            "output": str(args.output_dir),
        }
    )


def summary(report: dict[str, Any], criterion: Criterion) -> str:
    before, after = report[f"{criterion.held_out}_before"], report[f"{criterion.held_out}_after"]
    held_out = _before_and_after(before, after, ".4f")
    if held_out and criterion.beside:
        (key, title), scores = criterion.beside, report["metrics"]
        held_out += f"; {title} {_before_and_after(scores.get(f'{key}_before'), scores.get(key), '.4g')}"
    speed = [f"{report['steps']:,} steps", f"peak memory {report['peak_memory_bytes'] / 2**30:.2f} GiB"]
    if report["tokens_per_second"]:
        speed += [f"{report['tokens_per_second']:,.0f} tokens/s", f"{report['data_wait_share']:.0%} waiting for data"]
    return _table(
        {
            "run": ", ".join(speed),
            "held-out": f"{criterion.name} {held_out}" if held_out else "not measured",
            **({"forgot": _forgot(report["forgetting"])} if report["forgetting"] else {}),
            "verdict": textwrap.fill(
                f"{report['verdict']}. {report['verdict_reason']}", _WIDTH, break_on_hyphens=False
            ),
            "next": textwrap.fill(report["verdict_advice"], _WIDTH, break_on_hyphens=False),
        }
    )


def _forgot(forgetting: dict[str, Any]) -> str:
    amount = "NaN" if forgetting["divergence"] is None else f"{forgetting['divergence']:.3f}"
    replay = "with replay" if forgetting["replay_share"] else "without replay"
    return f"{amount} nats a token: the divergence from the base on its own samples, {replay}"


def _before_and_after(before: float | None, after: float | None, form: str) -> str:
    known = [(value, when) for value, when in ((before, "before"), (after, "after")) if value is not None]
    return ", ".join(f"{value:{form}} {when}" for value, when in known)


class Progress(ProgressCallback):
    """The stock bar with the criterion beside it. A recipe logs often for the plot's sake, so few logs become lines."""

    def __init__(self, criterion: Criterion, bar: bool, every_log: bool) -> None:
        super().__init__()
        self._criterion, self._bar, self._every_log, self._printed_step = criterion, bar, every_log, 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.current_step = self._printed_step = state.global_step
        if state.is_world_process_zero:
            self.training_bar = tqdm(
                total=state.max_steps, initial=state.global_step, unit="step", dynamic_ncols=True, disable=not self._bar
            )

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        if self._bar:
            super().on_prediction_step(*args, **kwargs)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs, step, name = kwargs["logs"], state.global_step, self._criterion.name
        if self.training_bar is None:
            return
        where = f"step {step:>{len(str(state.max_steps))}}/{state.max_steps}"
        if logs.get(self._criterion.held_out) is not None:
            self.training_bar.write(f"{where}  held-out {self._figures(logs, 'eval_')}")
        elif logs.get(name) is not None:
            self.training_bar.set_postfix_str(f"{name} {logs[name]:.4f}", refresh=False)
            if self._every_log or step - self._printed_step >= state.max_steps / _LINES_PER_RUN:
                self._printed_step = step
                rest = "".join(f"  {key} {logs[key]:.3g}" for key in ("grad_norm", "learning_rate") if key in logs)
                self.training_bar.write(f"{where}  {self._figures(logs)}{rest}")
        sys.stdout.flush()

    def _figures(self, logs: dict[str, float], prefix: str = "") -> str:
        name, (key, title) = self._criterion.name, self._criterion.beside or (None, None)
        beside = f"  {title} {logs[prefix + key]:.4g}" if key and prefix + key in logs else ""
        return f"{name} {logs[prefix + name]:.4f}{beside}"

    def close(self) -> None:
        """Take down the bars of a run that was stopped, so that they are not drawn over the error."""
        for bar in (self.prediction_bar, self.training_bar):
            if bar is not None:
                bar.close()


def _short(dtype: torch.dtype) -> str:
    return {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype, str(dtype))


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:<11}{text}".replace("\n", "\n" + " " * 11) for name, text in rows.items())


def describe_device(args: TrainingArguments) -> str:
    if args.device.type == "cuda":
        card = torch.cuda.get_device_properties(args.device)
        text = f"cuda, {card.name}, {card.total_memory / 2**30:.1f} GiB"
    elif args.device.type == "cpu":
        threads = torch.get_num_threads()
        text = f"cpu, {threads} thread{'s' * (threads > 1)}"
    else:
        text = str(args.device)
    return text + (f", in each of {args.world_size} processes" if args.world_size > 1 else "")
