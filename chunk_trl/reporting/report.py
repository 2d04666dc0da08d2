"""Write report.json and training_loss.png for a finished run, or scores.json for one that only scored."""

import json
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from peft import PeftModel
from transformers import Trainer

from chunk_trl.criterion import LOSS
from chunk_trl.model_folder.files import PLOT, REPORT
from chunk_trl.planner.objective import objective_of
from chunk_trl.reporting.meter import Meter, peak_memory_bytes
from chunk_trl.reporting.verdict import Curve, Verdict

FORMAT_VERSION = 1
SCORES = "scores.json"
_DATA_WAIT_LIMIT = 0.30
_SWITCH_WAIT_LIMIT = 0.05
_SETTINGS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "weight_decay", "max_grad_norm", "seed"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "max_length", "packing", "bf16", "fp16"),
    *("activation_checkpointing", "num_generations", "max_completion_length", "temperature", "beta"),
)
# Keys of an evaluation that describe its speed or the training so far, not the model.
_NOT_SCORES = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time", "num_tokens")
_MOST_CYCLE_MARKS = 40
_MOST_POINTS = 2000


def write_report(
    folder: Path,
    trainer: Trainer,
    meter: Meter,
    metrics: dict[str, float],
    warnings: Sequence[str],
    judge: Callable[..., Verdict],
    forgetting: dict[str, Any] | None,
) -> dict[str, Any]:
    """Write both files, and return the report. It holds no path and none of the data, so it is safe to publish."""
    args, state, plan = trainer.args, trainer.state, trainer.chunk_plan
    criterion = objective_of(args).criterion
    train = _loss_curve(trainer) if criterion == LOSS else _logged(state.log_history, criterion.name)
    held_out = _logged(state.log_history, criterion.held_out)
    coverage = trainer.chunk_coverage if plan else 1.0
    # With load_best_model_at_end the last evaluation is of an earlier step's model, and no part of the curve.
    curve = held_out[:-1] if args.load_best_model_at_end else held_out
    before = held_out[0][1] if held_out and held_out[0][0] == 0 else None  # unknown for data given to a resume
    rates = _logged(state.log_history, "learning_rate")
    epochs = state.epoch if isinstance(trainer.train_dataset, Sized) else None
    judged = curve[-1:] if before is None else curve
    error = max((error for _, error in _logged(state.log_history, f"{criterion.held_out}_error")), default=0.0)
    verdict = judge(train, judged, args.learning_rate, coverage, rates=rates, epochs=epochs, error=error)
    kept_best = args.load_best_model_at_end and state.best_model_checkpoint
    saved_step = state.best_global_step if kept_best else state.global_step
    if saved_step < state.global_step:
        why = "The run stopped early, and the" if trainer.stopped_early else "The"
        verdict = replace(verdict, advice=f"{why} model of step {saved_step:,} is the one saved, as it scored best.")
    cycle_steps = plan.cycle_steps if plan and plan.chunk_num > 1 else None
    figure = draw_losses(train, curve, cycle_steps, verdict.outcome.capitalize(), criterion.name)
    if criterion.beside:
        key, title = criterion.beside
        _draw_beside(figure, _logged(state.log_history, key), title)
        if before is not None:
            metrics = {f"{key}_before": _logged(state.log_history, f"eval_{key}")[0][1]} | metrics
    figure.savefig(folder / PLOT)

    waiting = meter.waiting / meter.seconds if meter.seconds else None
    if waiting and waiting > _DATA_WAIT_LIMIT:
        advice = "Try --dataloader_num_workers 2, or a local copy of the data instead of a stream."
        warnings = [*warnings, f"{waiting:.0%} of the training time went to waiting for data. {advice}"]
    switching = trainer.chunk_wait_seconds / meter.seconds if meter.seconds else None
    if switching and switching > _SWITCH_WAIT_LIMIT and plan.state != "reset":
        advice = "Raise --chunk_update_interval, or use --chunk_state reset."
        warnings = [*warnings, f"{switching:.0%} of the training time went to switching chunks. {advice}"]
    scores = last_scores(trainer)
    scores.pop(criterion.name, None)
    settings = {name: getattr(args, name) for name in _SETTINGS if hasattr(args, name)}
    report = {
        "format_version": FORMAT_VERSION,
        "verdict": verdict.outcome,
        "verdict_reason": verdict.reason,
        "verdict_advice": verdict.advice,
        "verdict_figures": verdict.figures,
        "warnings": list(warnings),
        **criterion.stored(),
        f"{criterion.held_out}_before": before,
        f"{criterion.held_out}_after": held_out[-1][1] if held_out else None,
        "metrics": scores | metrics,
        "forgetting": forgetting,
        "method": describe_method(trainer),
        "chunks": asdict(plan) | {"chunk_weights": trainer.chunk_weights} if plan else None,
        "coverage": coverage,
        "steps": state.global_step,
        "saved_step": saved_step,
        "epochs": state.epoch,
        "device": args.device.type,
        "dtype": str(trainer.model.dtype).removeprefix("torch."),
        "world_size": args.world_size,
        "engine": trainer.parallel_engine,
        "train_seconds": meter.seconds,
        "tokens_per_second": meter.tokens / meter.seconds if meter.tokens else None,
        "data_wait_share": waiting,
        "switch_wait_share": switching,
        "weight_wait_share": trainer.weight_wait_share,
        "peak_memory_bytes": peak_memory_bytes(args.device),
        "settings": settings,
        "versions": {name: version(name) for name in ("torch", "transformers", "trl", "peft")},
    }
    report = _plain(report)
    (folder / REPORT).write_text(json.dumps(report, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    return report


def write_scores(folder: Path, scores: dict[str, float]) -> None:
    metrics = _plain(scores)
    record = {"format_version": FORMAT_VERSION, "eval_loss": metrics.pop("loss", None), "metrics": metrics}
    (folder / SCORES).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def last_scores(trainer: Trainer) -> dict[str, float]:
    """What the last evaluation says of the model, without its speed."""
    figure = objective_of(trainer.args).criterion.held_out
    logs: Mapping[str, Any] = next((entry for entry in reversed(trainer.state.log_history) if figure in entry), {})
    named = {key.removeprefix("eval_"): value for key, value in logs.items() if key.startswith("eval_")}
    return {name: value for name, value in named.items() if name not in _NOT_SCORES}


def describe_method(trainer: Trainer) -> str:
    """For the whole model `chunks` or `dense`, and the PEFT method's name for an adapter."""
    if isinstance(trainer.model, PeftModel):
        return trainer.model.active_peft_config.peft_type.value.lower()
    return "chunks" if trainer.chunk_plan else "dense"


def _loss_curve(trainer: Trainer) -> Curve:
    """Every step of this start, after what the checkpoint's logs recall of the steps before it."""
    watched = trainer.loss_watch.curve
    first = watched[0][0] if watched else math.inf
    return [*(point for point in _logged(trainer.state.log_history, "loss") if point[0] < first), *watched]


def _logged(history: list[dict[str, Any]], key: str) -> Curve:
    return [(entry["step"], entry[key]) for entry in history if entry.get(key) is not None]


def _plain(value: Any) -> Any:
    """Strict JSON has no NaN, so one becomes null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return getattr(value, "value", value)


def draw_losses(train: Curve, held_out: Curve, cycle_steps: int | None, title: str, name: str = "loss") -> Figure:
    """Training loss with its moving mean, held-out loss, and a line where each cycle through the chunks ends."""
    train, held_out = ([point for point in curve if math.isfinite(point[1])] for curve in (train, held_out))
    steps = max((step for step, _ in (*train, *held_out)), default=1)
    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()

    points = _thin(train)
    if len(points) >= 20:
        axes.plot(*zip(*points, strict=True), color="tab:blue", alpha=0.25, linewidth=0.8, label="training")
        axes.plot(*zip(*_smooth(points), strict=True), color="tab:blue", label="training, moving mean")
    elif points:
        axes.plot(*zip(*points, strict=True), color="tab:blue", marker=".", label="training")
    if held_out:
        # Two points say nothing about the path between them.
        style = "-" if len(held_out) > 2 else ":"
        axes.plot(*zip(*held_out, strict=True), color="tab:orange", marker="o", linestyle=style, label="held-out")

    if cycle_steps and cycle_steps <= steps:
        every = math.ceil(steps // cycle_steps / _MOST_CYCLE_MARKS)
        label = "end of a cycle" if every == 1 else f"every {every} cycles"
        ends = range(cycle_steps * every, steps + 1, cycle_steps * every)
        axes.vlines(
            ends, 0, 1, transform=axes.get_xaxis_transform(), colors="0.6", linestyles="--", lw=0.8, label=label
        )

    losses = [loss for _, loss in (*points, *held_out)]
    if losses and min(losses) > 0 and max(losses) > 30 * min(losses):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(losses) < 1e4 * min(losses) else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.set(xlabel="step", ylabel=name, title=title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if losses:
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _draw_beside(figure: Figure, curve: Curve, title: str) -> None:
    """A second training figure, on a scale of its own at the right."""
    if points := _thin(curve):
        axes = figure.axes[0].twinx()
        axes.plot(*zip(*(_smooth(points) if len(points) >= 20 else points), strict=True), color="tab:green", lw=1)
        axes.set_ylim(bottom=0)
        axes.set_ylabel(title, color="tab:green")
        axes.spines["top"].set_visible(False)


def _thin(curve: Curve) -> Curve:
    size = max(1, math.ceil(len(curve) / _MOST_POINTS))
    groups = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(group[-1][0], fmean(loss for _, loss in group)) for group in groups]


def _smooth(curve: Curve) -> Curve:
    """A centred mean, which narrows at the start so as not to hide the first steep fall."""
    radius = max(2, len(curve) // 30)
    windows = (curve[i - min(i, radius) : i + min(i, radius) + 1] for i in range(len(curve)))
    return [(step, fmean(loss for _, loss in window)) for (step, _), window in zip(curve, windows, strict=True)]
