"""Held-out loss of chunk updates at their defaults, beside dense training, LoRA and BAdam on the same batches.

    python -m benchmarks.quality.short_runs --data DIR                  # three hours on one core; exits 1 on a miss
    python -m benchmarks.quality.short_runs --data DIR --jobs wikitext  # one job

A peer runs at each of its rates with the first seed, and at the best of them with the others. Finished runs are kept
in --ledger and not repeated; delete that file after changing the code.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.harness.jobs import JOBS
from benchmarks.harness.ledger import Ledger
from benchmarks.harness.trial import Trial

RATES = {
    "gsm8k": {"dense": (5e-5, 1e-4, 2e-4), "lora": (5e-4, 1e-3, 2e-3), "badam": (3e-4, 1e-3, 3e-3)},
    "wikitext": {"dense": (1e-4, 2e-4, 4e-4)},
    "alpaca": {"dense": (1e-5, 3e-5, 1e-4)},
    "scratch": {"dense": (5e-4, 1e-3, 2e-3), "lora": (1e-3, 3e-3, 1e-2), "lora+ends": (1e-3, 3e-3, 1e-2)},
}
# Job -> chunks -> the least share of dense training's fall in loss.
SHARES = {"gsm8k": {8: 0.98, 32: 0.96}, "wikitext": {8: 0.95}, "alpaca": {8: 0.95}, "scratch": {8: 0.97}}
PLOTTED_STEPS = (8, 24)  # scored on the way with the first seed, and a peer's middle rate


@dataclass(frozen=True)
class Outcome:
    """One method's runs, a seed each."""

    runs: list[dict[str, Any]]
    other_rates: str = ""

    @property
    def loss(self) -> float:
        return mean(map(final_loss, self.runs))

    @property
    def times(self) -> list[float]:
        return [sum(run["seconds"]) for run in self.runs]

    @property
    def seconds(self) -> float:
        return mean(self.times)

    @property
    def peak_bytes(self) -> int:
        return max(run["peak_bytes"] for run in self.runs)


def final_loss(run: dict[str, Any]) -> float:
    return run["losses"][-1][1]


def trial(job: str, method: str, seed: int, rate: float | None = None, chunks: int | None = None) -> Trial:
    on_the_way = PLOTTED_STEPS if job == "gsm8k" and seed == 0 and (chunks or rate == RATES[job][method][1]) else ()
    start = (0,) if chunks == 8 and seed == 0 else ()
    settings = {"chunk_num": chunks} if chunks else {}
    return Trial(job, method, rate, seed, evaluate_at=(*start, *on_the_way, JOBS[job].steps), settings=settings)


def best_of(ledger: Ledger, job: str, method: str, seeds: Sequence[int]) -> Outcome:
    losses = {rate: final_loss(ledger.result(trial(job, method, 0, rate))) for rate in RATES[job][method]}
    best = min(losses, key=losses.__getitem__)
    others = ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in losses.items() if rate != best)
    return Outcome([ledger.result(trial(job, method, seed, best)) for seed in seeds], others)


def in_equal_time(ledger: Ledger, ours: Outcome, lora: Outcome) -> Outcome:
    """Ours for as many steps as our slowest run would make in 95% of LoRA's fastest, with the schedule to match."""
    steps = int(0.95 * JOBS["gsm8k"].steps * min(lora.times) / max(ours.times))
    trials = (trial("gsm8k", "chunks", seed, chunks=8) for seed in range(len(ours.runs)))
    return Outcome([ledger.result(replace(each, steps=steps, evaluate_at=(steps,))) for each in trials])


def run_job(ledger: Ledger, job: str) -> tuple[dict[str, Outcome], dict[str, bool]]:
    seeds = range(3 if job in ("gsm8k", "alpaca") else 1)
    found = {
        f"{chunks} chunks": Outcome([ledger.result(trial(job, "chunks", seed, chunks=chunks)) for seed in seeds])
        for chunks in SHARES[job]
    }
    found |= {method: best_of(ledger, job, method, [0] if method == "badam" else seeds) for method in RATES[job]}
    ours, lora = found["8 chunks"], found.get("lora")
    untrained = ours.runs[0]["losses"][0][1]

    def share(outcome: Outcome) -> float:
        return (untrained - outcome.loss) / (untrained - found["dense"].loss)

    checks = {
        f"{chunks} chunks reach {least:.0%} of dense's fall": share(found[f"{chunks} chunks"]) >= least
        for chunks, least in SHARES[job].items()
    }
    if lora and job == "gsm8k":
        timed = ours
        if ours.loss > lora.loss or ours.seconds > lora.seconds:
            timed = found["8 chunks, in LoRA's time"] = in_equal_time(ledger, ours, lora)
        checks["no higher a loss than LoRA in its time"] = timed.loss <= lora.loss and timed.seconds <= lora.seconds
        allowance = 16 * ours.runs[0]["weights"] // 8
        checks["LoRA's memory plus 16 bytes an active weight"] = ours.peak_bytes <= lora.peak_bytes + allowance
    elif lora:
        checks["clearly below LoRA"] = ours.loss < lora.loss - 0.1

    print(f"\n{job}: untrained {untrained:.3f}\n")
    print("| Method | Rate | Steps | Loss | By seed | Share of dense's fall | Seconds | Peak MiB | Other rates |")
    print("|---" * 9 + "|")
    for name, outcome in found.items():
        first, each = outcome.runs[0], ", ".join(f"{final_loss(run):.3f}" for run in outcome.runs)
        print(
            f"| {name} | {first['rate']:g} | {len(first['seconds'])} | {outcome.loss:.4f} | {each} "
            f"| {share(outcome):.1%} | {outcome.seconds:.0f} | {outcome.peak_bytes // 2**20} | {outcome.other_rates} |"
        )
    return found, checks


def plot(found: dict[str, Outcome], file: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, outcome in found.items():
        run = outcome.runs[0]
        points = [(step, loss) for step, loss in run["losses"] if step]
        clock = list(accumulate(run["seconds"]))
        by_step.plot(*zip(*points, strict=True), marker="o", label=name)
        by_time.plot([clock[step - 1] for step, _ in points], [loss for _, loss in points], marker="o")
    by_step.set(xlabel="steps", ylabel="held-out loss (first seed)")
    by_time.set(xlabel="seconds of training")
    by_step.legend()
    figure.savefig(file, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that benchmarks/README.md describes")
    parser.add_argument("--jobs", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--ledger", type=Path, default=Path("outputs/quality.jsonl"))
    parser.add_argument("--plot", type=Path, default=Path("outputs/quality.png"))
    options = parser.parse_args()

    ledger, missed = Ledger(options.ledger, options.data), False
    for job in options.jobs:
        found, checks = run_job(ledger, job)
        if job == "gsm8k":
            plot(found, options.plot)
        for check, met in checks.items():
            print(f"{'met' if met else 'MISSED'}: {check}", flush=True)
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
