import math
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing import ProcessRaisedException

from chunk_trl import cli
from chunk_trl.errors import InputError
from tests.chunk_runs import assert_same_bits
from tests.launch.runs import write_rows
from tests.parallel import scenarios
from tests.parallel.processes import ENGINES, in_two_processes
from tests.parallel.scenarios import saved
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow

REALLY_RAN = {
    "ddp": ("DistributedDataParallel", "NoneType"),
    "zero1": ("DeepSpeedEngine", "DeepSpeedZeroOptimizer"),
    "zero2": ("DeepSpeedEngine", "DeepSpeedZeroOptimizer"),
    "zero3": ("DeepSpeedEngine", "DeepSpeedZeroOptimizer_Stage3"),
    "fsdp2": ("FSDPLlamaForCausalLM", "NoneType"),
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return scenarios.everything(None, tmp_path_factory.mktemp("alone"))


@pytest.fixture(scope="module", params=ENGINES)
def launch(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return request.param, folder, in_two_processes(scenarios.everything, request.param, folder)


def test_the_engine_really_ran_and_split_the_weights_if_it_should(launch):
    engine, _, ranks = launch
    for run in (runs["assisted"] for runs in ranks):
        assert (run["engine"], run["wrapper"], run["optimizer"]) == (engine, *REALLY_RAN[engine])
        assert run["share"] == pytest.approx(0.5 if engine in ("zero3", "fsdp2") else 1, abs=0.02)


def test_two_processes_end_where_one_does(launch, alone):
    runs = launch[2][0]
    # A sharding engine folds the assist at a save, so a run that saves takes a slightly different path.
    for name in runs.keys() - {"unbroken", "resumed"}:
        torch.testing.assert_close(saved(runs[name]), saved(alone[name]), atol=5e-5, rtol=0, msg=f"{name}: {{}}".format)
        if "dpo" in name:
            assert runs[name]["losses"][0] == pytest.approx(math.log(2), abs=1e-4)


def test_a_resume_mid_chunk_is_bit_exact_with_the_resting_state_stored_once(launch):
    engine, folder, (runs, _) = launch
    assert_same_bits(saved(runs["resumed"]), saved(runs["unbroken"]))
    stored = Counter()
    for file in (folder / "saved" / "checkpoint-11" / "chunk_state").glob("resting-*"):
        stored[file.stem[-1]] += sum(value.numel() for value in load_file(file).values())
    assert stored.keys() == ({"0"} if engine == "ddp" else {"0", "1"})
    assert stored.total() == pytest.approx(2 * 3 / 4 * tiny_model("llama_tied").num_parameters(), rel=0.1)


def test_a_sharded_checkpoint_is_refused_by_another_engine(launch, tmp_path):
    engine, folder, _ = launch
    resume = partial(scenarios.train, tiny_model("llama_tied"), tmp_path, None, folder / "saved" / "checkpoint-11")
    if engine == "ddp":
        torch.testing.assert_close(
            saved(resume(**scenarios.ASSISTED)), saved(launch[2][0]["unbroken"]), atol=5e-5, rtol=0
        )
    else:
        with pytest.raises(InputError, match=f"written under {engine} on 2 processes"):
            resume(**scenarios.ASSISTED)


@pytest.mark.parametrize(
    ("engine", "recipe", "adapter"), [("zero3", "sft", False), ("fsdp2", "sft", False), ("zero3", "dpo", True)]
)
def test_a_recipe_on_split_weights_leaves_a_model_that_passes_the_check(job, engine, recipe, adapter):
    if recipe == "dpo":
        pairs = [{"prompt": f"{n}+1? ", "chosen": f"It is {n + 1}.", "rejected": "No idea."} for n in range(20)]
        write_rows(Path(job.train), pairs[:16]), write_rows(Path(job.held_out), pairs[16:])
    argv = [
        recipe,
        *job.argv("--peft_type curlora --lora_r 4" if adapter else "--chunk_num 2"),
        "--activation_checkpointing",
    ]
    assert in_two_processes(scenarios.recipe, engine, argv) == [0, 0]
    assert (job.report["engine"], job.report["world_size"]) == (engine, 2)
    assert job.report["eval_loss_after"] < job.report["eval_loss_before"]
    if adapter:
        assert cli.main(["merge", str(job.out), str(job.folder / "merged")]) == 0
    assert cli.main(["check", str(job.folder / "merged" if adapter else job.out)]) == 0


def test_a_process_that_fails_ends_with_its_own_error_and_waits_for_no_other(tmp_path):
    with pytest.raises(ProcessRaisedException, match="the second process alone"):
        in_two_processes(scenarios.one_fails, "zero3", tmp_path)


def test_a_stock_deepspeed_json_trains_in_bf16_with_the_derived_rate_and_the_assists_own(tmp_path):
    (derived, *groups), changed, names = in_two_processes(scenarios.stock_json, "zero3", tmp_path)[0]
    assert groups == pytest.approx([derived, derived, 0.05 / 16**0.5])
    assert all(changed.values()) and not any("chunk" in name for name in names)


def test_ddp_sends_only_the_active_chunks_gradient(tmp_path):
    sent = in_two_processes(scenarios.gradient_traffic, "ddp", tmp_path)[0]
    assert sent[0] == 4 * tiny_model("llama_tied").num_parameters()
    for chunk_num in (4, 8):
        assert sent[chunk_num] / sent[0] == pytest.approx(1 / chunk_num, rel=0.1)
