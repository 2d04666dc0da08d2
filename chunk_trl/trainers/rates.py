"""The learning rate for a run that names none. docs/chunks.md gives the reasons."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from chunk_trl.chunking.assist.choice import FULL, AssistRank
from chunk_trl.models.adapted import active_config
from chunk_trl.models.heads import task_head
from chunk_trl.models.split_weights import full_shape, is_partitioned, layer_by_layer, local_part, root_mean_square
from chunk_trl.models.towers import tower_weights
from chunk_trl.planner.objective import OTHER, SFT, ObjectiveShape, objective_of
from chunk_trl.trainers import planning
from chunk_trl.trainers.arguments import ChunkArguments
from chunk_trl.trainers.data_sample import DataSample
from chunk_trl.trainers.distributed.parallel import engine_name, from_first_process

ADAPTER_RATE = 2e-4
SHARE_OF_SCALE = 5e-4
NEW_TEXT_SHARE = 0.22  # over the model's size
UNTRAINED_SHARE_TIMES_ROOT_WIDTH = 0.75
FULL_RATE_TOKENS, LARGE_STEP_TOKENS = 200, 512  # in a step
TASK_FACTOR_TIMES_LAYERS, MOST_TASK_FACTOR = 15, 2.5


@dataclass(frozen=True)
class Work:
    """What the rate depends on, beside the model. None stands for what the data does not tell."""

    objective: ObjectiveShape = SFT
    chunk_num: int = 1
    assist: AssistRank = 0
    supervised_tokens: float | None = None  # in one step
    surprise: Callable[[], float | None] = lambda: None  # runs the model, so it is called only if it matters


_PLAIN = Work()


def is_ours(trainer: Any) -> bool:
    """Whether our defaults and guards were made for this trainer. Any other keeps its own."""
    has_own_shape = hasattr(trainer.args, "objective_shape")
    return trainer._is_task or has_own_shape or _rate_owner(trainer.args).__name__ in ("SFTConfig", "DPOConfig")


def choose_learning_rate(trainer: Any) -> float:
    args = trainer.args
    if not is_ours(trainer):
        return vars(_rate_owner(args))["learning_rate"]
    objective = objective_of(args)
    chunk_num = planning.count_chunks(trainer) if args.chunk_tuning else 1
    work = Work(objective, chunk_num, planning.choose_assist(trainer, chunk_num))
    if objective.full_rank_assist and not (objective.generates or active_config(trainer.model)):
        sample = DataSample(trainer)
        work = replace(work, supervised_tokens=sample.supervised_tokens(), surprise=sample.surprise)
        if engine_name(trainer) not in ("single", "ddp"):
            surprise = _surprise_before_sharding(trainer, sample)
            work = replace(work, surprise=lambda: surprise)
    return from_first_process(trainer, lambda: default_learning_rate(trainer.model, work))


def _surprise_before_sharding(trainer: Any, sample: DataSample) -> float | None:
    """Measured once, since an evaluation may wrap the model before training starts. Only the first process gets it."""
    weights = list(trainer.model.parameters())
    if not hasattr(trainer, "_surprise"):
        trainer._surprise = None
        # ZeRO-3 needs every process to gather a weight. Under FSDP2 the others may not have loaded any.
        runs_here = trainer.args.process_index == 0 or any(map(is_partitioned, weights))
        if runs_here and not any(isinstance(weight, DTensor) for weight in weights):
            with layer_by_layer(trainer.model, trainer.args.device):
                trainer._surprise = sample.surprise()
    return trainer._surprise


def default_learning_rate(model: nn.Module, work: Work = _PLAIN) -> float:
    """Adam moves each weight by about the rate, so the rate is a share of the weights' size."""
    if config := active_config(model):
        return _rounded(getattr(config, "default_learning_rate", ADAPTER_RATE) * work.objective.rate_factor)
    towers = {id(weight) for weight in tower_weights(model).values() if not weight.requires_grad}
    weights = [each for each in model.parameters() if each.is_floating_point() and id(each) not in towers]
    weights = [weight for weight in weights if local_part(weight).numel()]
    matrices = [weight for weight in weights if len(full_shape(weight)) > 1] or weights
    sizes = (root_mean_square(local_part(matrix)) for matrix in matrices)
    scale = median([size for size in sizes if 0 < size < math.inf] or [0.02])
    width = median(min(full_shape(matrix)[-2:] or (1,)) for matrix in matrices)
    untrained = _is_untrained(weights)
    if untrained:
        share = UNTRAINED_SHARE_TIMES_ROOT_WIDTH / math.sqrt(width)
    else:
        share = max(SHARE_OF_SCALE, _share_for_new_text(model, work))
    # A weight gets one step in `chunk_num`, and independent steps add up as a square root. The low-rank assist makes
    # up for that in a fine-tune, but its steps are far too small to do so from scratch.
    if not work.assist or (untrained and work.assist != FULL):
        share *= math.sqrt(min(work.chunk_num, 8))
    factor = work.objective.rate_factor * _small_batch_factor(work.supervised_tokens) * _task_factor(model, work)
    return _rounded(_rounded(scale * share) * factor)


def _share_for_new_text(model: Any, work: Work) -> float:
    """A small model or a large step bears a high rate, and much to learn repays it. Resting weights do not."""
    config = getattr(getattr(model, "config", None), "get_text_config", lambda: None)()
    size = getattr(config, "hidden_size", 0) ** 0.5 * getattr(config, "num_hidden_layers", 0) ** 0.25
    if not size or (work.chunk_num > 1 and work.assist != FULL):
        return 0.0
    batch = min(2.0, max(1.0, (work.supervised_tokens or 0) / LARGE_STEP_TOKENS) ** 0.25)
    return NEW_TEXT_SHARE / size * batch * min(1.0, work.surprise() or 0.0) ** 2


def _small_batch_factor(tokens: float | None) -> float:
    """Adam's steps are as long on a few tokens as on many, but their noise grows with the root of the shortfall."""
    return 1.0 if tokens is None else math.sqrt(min(1.0, max(1.0, tokens) / FULL_RATE_TOKENS))


def _task_factor(model: Any, work: Work) -> float:
    """A backbone must move far to serve a new head. Only a shallow one gets more, since deep encoders can collapse."""
    if work.objective != OTHER or not task_head(model):
        return 1.0
    layers = getattr(model.config, "num_hidden_layers", None) or TASK_FACTOR_TIMES_LAYERS
    return min(max(TASK_FACTOR_TIMES_LAYERS / layers, 1.0), MOST_TASK_FACTOR)


def _rate_owner(args: Any) -> type:
    """The arguments' class whose default rate ours has displaced."""
    kinds = (kind for kind in type(args).__mro__ if not issubclass(kind, ChunkArguments))
    return next(kind for kind in kinds if "learning_rate" in vars(kind))


def _is_untrained(weights: Iterable[Tensor]) -> bool:
    """Norms and biases start as constants, and no trained model has them all still so."""
    vectors = [local_part(weight) for weight in weights if len(full_shape(weight)) == 1]
    return bool(vectors) and all(bool((vector == vector[0]).all()) for vector in vectors)


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
