"""Learn questions and answers by heart, judged by the share of right tokens."""

from dataclasses import dataclass, replace

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer
from chunk_trl.criterion import Criterion
from chunk_trl.data import prepare_sft, sft_settings
from chunk_trl.flag import flag
from chunk_trl.objectives import Objective
from chunk_trl.planner.objective import SFT
from chunk_trl.reporting.verdict import Verdict

ACCURACY = Criterion("mean_token_accuracy", higher_is_better=True, beside=("loss", "loss"))


@dataclass
class RecallConfig(ChunkSFTConfig):
    least_accuracy: float = flag("The held-out accuracy below which the model is not pushed.", 0.0)
    objective_shape = replace(SFT, name="recall", title="recall", extra_passes=2, rate_factor=3.0, criterion=ACCURACY)


class RecallTrainer(ChunkSFTTrainer):
    pass


def prepare(data, tokenizer, **settings):
    """Its data layout: the columns `cue` and `recall`."""
    return prepare_sft(replace(data, column_map=["cue=question", "recall=answer"]), tokenizer, **settings)


def judge(train, held_out, *_, **__):
    outcome = "still improving" if held_out[-1][1] > held_out[0][1] else "not learning"
    return Verdict(outcome, f"Held-out accuracy is {held_out[-1][1]:.0%}.", "Read its answers.", {})


def objections(report):
    too_low = report["eval_mean_token_accuracy_after"] < report["metrics"]["least_accuracy"]
    return ["it recalls too little"] if too_low else []


OBJECTIVE = Objective(
    RecallConfig,
    RecallTrainer,
    prepare,
    sft_settings,
    judge=judge,
    objections=objections,
    main_flags=("least_accuracy SHARE",),
)
