"""Llama-3-8B's step on a 24 GB card, counted and not timed: chunk updates without replay, beside LoRA.

    python -m benchmarks.speed.count    # needs no GPU and no download; exits 1 on a miss

The planner settles each run, and the real engine takes its steps on tensors that have shapes and no data. Each call is
priced at a 4090's peak rates, by its arithmetic or by its bytes, whichever takes longer; attention gets half the rate.
The host launches calls while the card computes. No real kernel reaches that roofline, for either method.

The last columns are what the plan of each chunk run costs this CPU, and its step time over the counted one.
"""

import math
import time

import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from benchmarks.harness.jobs import JOBS
from chunk_trl.chunking.assist.choice import AUTO
from chunk_trl.planner.choice import Choice, choose
from chunk_trl.planner.duration import estimate
from chunk_trl.planner.job import GIB, Batch, Job, Machine
from chunk_trl.planner.replay import FEWEST_SAMPLES, sampling_bytes
from chunk_trl.planner.simulation.work import Call, Work
from chunk_trl.planner.trace import trace_effort

TARGETS = {(1, 2048): 3000, (8, 512): 3000, (8, 128): 2600}  # rows and their tokens -> tokens a second
MOST_BYTES, MOST_PLAN_SECONDS, MOST_PLAN_ERROR = 22 * GIB, 8, 0.2
MOST_WITH_REPLAY, CALLS_A_TOKEN = 1.25, 4000  # generous: 32 layers, and choosing the tokens
HALF_FLOPS, FLOAT_FLOPS, BYTES_A_SECOND, SHORTEST_KERNEL, LAUNCH = 165e12, 83e12, 1008e9, 1.5e-6, 7e-6
CARD = Machine(host_bytes=64 * GIB, gpu_bytes=JOBS["llama3-8b"].card_bytes)


def seconds(work: Work) -> float:
    calls = {call: count for call, count in work.items() if call != Call()}  # a view launches nothing

    def kernel(call: Call) -> float:
        rate = FLOAT_FLOPS if call.dtype == torch.float32 else HALF_FLOPS
        return max(call.flops / rate, call.moved / BYTES_A_SECOND, SHORTEST_KERNEL)

    return max(sum(count * kernel(call) for call, count in calls.items()), LAUNCH * sum(calls.values()))


def settle(rows: int, length: int, adapter: LoraConfig | None, replay_share: float | str = 0) -> Choice:
    job = Job(
        config=JOBS["llama3-8b"].config,
        batch=Batch(rows, length),
        steps=1000,
        tokens_per_step=rows * length,
        build=AutoModelForCausalLM.from_config,
        dtype=torch.bfloat16,
        autocast=torch.bfloat16,
        adapter=adapter,
        assist_rank=AUTO,
        suits_full_assist=True,
        batch_tokens=None,
        replay_share=replay_share,
        on_gpu=True,
    )
    return choose(job, CARD)


def tokens_a_second(choice: Choice) -> float:
    effort = trace_effort(choice.job, choice.chunk_num, choice.interval, choice.checkpointing, True, False)
    return choice.job.tokens_per_step / sum(times * seconds(work) for times, work in effort.step)


def time_with_replay(rows: int, length: int, speed: float) -> tuple[float, Choice]:
    """Of the whole run, over one without. A written token takes a read of weights and cache, or its launches."""
    choice = settle(rows, length, None, AUTO)
    job, plan = choice.job, choice.job.replay
    assert plan
    token = max((choice.sizes.model_bytes + sampling_bytes(job)) / BYTES_A_SECOND, CALLS_A_TOKEN * LAUNCH)
    arithmetic = 2 * choice.sizes.trainable * plan.length * (plan.samples + FEWEST_SAMPLES) / HALF_FLOPS
    sampling = math.ceil(plan.samples / plan.at_once) * plan.length * token + arithmetic
    return speed / tokens_a_second(choice) + sampling * speed / (job.steps * job.tokens_per_step), choice


def main() -> int:
    print("| Rows x tokens | Chunks | Tokens a pass | Layers kept | GiB | Tokens a second | LoRA's | Ratio ", end="")
    print("| Seconds to plan | Planned step | With replay: time, GiB |\n" + "|---" * 11 + "|")
    missed = []
    for (rows, length), target in TARGETS.items():
        began = time.process_time()
        step = estimate(ours := settle(rows, length, None)).step
        planning = time.process_time() - began
        lora = settle(rows, length, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
        speed, peer = tokens_a_second(ours), tokens_a_second(lora)
        plan = f"{ours.chunk_num} | {ours.batch_tokens:,} | {ours.kept_layers} | {ours.device_bytes / GIB:.1f}"
        over_count = step * speed / (rows * length)
        speeds = f"{speed:,.0f} | {peer:,.0f} | {speed / peer:.2f}"
        slower, held = time_with_replay(rows, length, speed)
        replay = f"{slower:.2f}, {held.device_bytes / GIB:.1f}"
        print(f"| {rows} x {length:,} | {plan} | {speeds} | {planning:.1f} | {over_count:.2f} | {replay} |", flush=True)
        if slower > MOST_WITH_REPLAY or not held.fits:
            missed.append(f"MISSED: replay that fits, in {MOST_WITH_REPLAY} times the time")
        if planning > MOST_PLAN_SECONDS or abs(over_count - 1) > MOST_PLAN_ERROR:
            missed.append(f"MISSED: a plan in {MOST_PLAN_SECONDS} s, within {MOST_PLAN_ERROR:.0%} of the count")
        if speed < target or ours.device_bytes > MOST_BYTES:
            missed.append(f"MISSED: {target:,} tokens a second at {rows} x {length:,}, within {MOST_BYTES // GIB} GiB")
    print("\n".join(missed))
    return int(bool(missed))


if __name__ == "__main__":
    raise SystemExit(main())
