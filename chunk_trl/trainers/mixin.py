"""`ChunkUpdateMixin`: connects the chunk engine to any transformers `Trainer`, whose own loop runs unchanged."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from chunk_trl.chunking.backends import optimizer_state
from chunk_trl.chunking.engine import ChunkEngine
from chunk_trl.chunking.gradients.trl_head import use_sliced_head
from chunk_trl.chunking.needed import engine_runs
from chunk_trl.chunking.offload.activations import offload_pinned_or_not
from chunk_trl.chunking.offload.settings import OffloadSettings
from chunk_trl.chunking.order import forward_order
from chunk_trl.chunking.schedule import ChunkPlan
from chunk_trl.chunking.snapshot import Snapshot, read_snapshot, save_snapshot
from chunk_trl.chunking.triton_support import triton_is_broken
from chunk_trl.errors import InputError
from chunk_trl.models.adapters.internals import prevent_repacking
from chunk_trl.models.card_kernels import suit_kernels_to_card
from chunk_trl.models.heads import keep_own_head
from chunk_trl.models.precision import fp32_products
from chunk_trl.models.split_weights import full_shape
from chunk_trl.models.unasked import without_hub_kernels
from chunk_trl.trainers import planning
from chunk_trl.trainers.arguments import ChunkArguments
from chunk_trl.trainers.callbacks.engine_steps import EngineSteps, samples_answers
from chunk_trl.trainers.callbacks.watches import LossWatch, WeightWatch
from chunk_trl.trainers.distributed import deepspeed_config, parallel
from chunk_trl.trainers.model_setup import FreshModels, ModelSetup
from chunk_trl.trainers.passes import Passes, wrapping
from chunk_trl.trainers.rates import choose_learning_rate, is_ours
from chunk_trl.trainers.records import Records
from chunk_trl.trainers.stock_hooks import StockHooks, freeze_unsaved
from chunk_trl.trainers.weight_streaming import WeightStreaming

_Trainer: Any = object  # stands for the trainer that follows the mixin


class ChunkUpdateMixin(FreshModels, Records, ModelSetup, Passes, WeightStreaming, StockHooks, _Trainer):
    """Gives a `Trainer` chunk updates. List it first, and pass arguments that extend `ChunkArguments`.

    ```python
    class MyChunkTrainer(ChunkUpdateMixin, MyTrainer): ...

    @dataclass
    class MyChunkArguments(ChunkArguments, MyArguments): ...
    ```

    Once training has begun, `chunk_plan` holds what the `auto` fields came to, `chunk_coverage` the share of the
    trainable weights that have trained, and `chunk_wait_seconds` the time spent on switches.
    """

    chunk_plan: ChunkPlan | None = None
    optimizer: Any
    model_wrapped: Any
    _snapshot: Snapshot | None = None
    _own_optimizer: Any = None
    _coverage = _wait_seconds = 0.0
    _is_task = _has_trained = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        config = next((given for given in (*args, *kwargs.values()) if isinstance(given, ChunkArguments)), None)
        self.checkpoint_files: dict[str, Callable[[Path], None]] = {}  # further ones, each with what writes it
        suit_kernels_to_card()
        with without_hub_kernels(getattr(config, "model_init_kwargs", None)):  # TRL loads what is given by path
            super().__init__(*args, **kwargs)
        if not isinstance(self.args, ChunkArguments):
            raise InputError(
                f"{type(self).__name__} got {type(self.args).__name__}, which has no chunk fields. Pass a dataclass "
                f"that extends both: `class MyArguments(ChunkArguments, {type(self.args).__name__})`."
            )
        zero_is_fault = is_ours(self) and not samples_answers(self.args)
        self.loss_watch, self._weight_watch = LossWatch(zero_is_fault=zero_is_fault), WeightWatch()
        # Behind the stock flow callback, whose wish to save a watch may veto, and before all others: they must see
        # current weights, and must not save a model that a watch would stop.
        self.callback_handler.callbacks[1:1] = [EngineSteps(self), self.loss_watch, self._weight_watch]
        self._suit_model_to_engine()
        parallel.require_asked_engine(self)
        parallel.suit_fsdp_to_embedding(self)
        self._offload_settings = OffloadSettings.read(self.args.enable_chunk_prefetch)
        deepspeed_config.gather_when_saving(self)
        deepspeed_config.allow_released_weights(self)
        deepspeed_config.adopt_learning_rate(self)
        self._derive_learning_rate()

    @property
    def parallel_engine(self) -> str:
        """`single`, `ddp`, `zero1` to `zero3`, or `fsdp2`."""
        return parallel.engine_name(self)

    @property
    def chunk_wait_seconds(self) -> float:
        return self._engine.wait_seconds if self._engine else self._wait_seconds

    @property
    def chunk_coverage(self) -> float:
        return self._engine.coverage if self._engine else self._coverage

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with wrapping(self, "create_optimizer", self._create_on_slots):
                return super().train(*args, **kwargs)
        finally:
            self._close_engine()

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with fp32_products(self.model):
            return super().prediction_step(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None:
            self._own_optimizer = super().create_optimizer(*args, **kwargs)
        return self.optimizer

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._signals, self._engine.folded() if self._engine else nullcontext():
            super().save_model(*args, **kwargs)

    def _suit_model_to_engine(self) -> None:
        prevent_repacking(self.model)
        keep_own_head(self.model)
        freeze_unsaved(self.model)
        if self.args.chunk_tuning or triton_is_broken(self.args.device):
            use_sliced_head(self.model)

    def _create_on_slots(self, create_optimizer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Keep the optimizer's kind and settings, which may be a subclass's, and give it the engine's groups."""
        if self.optimizer is not None or not self._engine:
            return create_optimizer(*args, **kwargs)
        made = create_optimizer(*args, **kwargs)
        optimizer = self.optimizer = self._own_optimizer = self.optimizer or made
        _require_supported(type(optimizer), type(optimizer).__name__)
        settings = optimizer_state.common_settings(optimizer)
        optimizer.param_groups.clear()
        for group in self._engine.parameter_groups(settings["weight_decay"], settings):
            optimizer.add_param_group(settings | group)
        deepspeed_config.schedule_each_group(self)
        return optimizer

    def _steady_weights(self) -> list[str]:
        """Names of the parameters that train at every step instead of in a chunk."""
        return []

    def _before_optimizer(self, steps: int, checkpoint: Path | None) -> None:
        self._close_engine()  # `auto_find_batch_size` starts over without leaving `train()`
        if (self.args.activation_checkpointing_kwargs or {}).get("offload"):
            offload_pinned_or_not(self.model)
        weights = planning.trainable(self.model)
        if not weights:
            raise InputError("Nothing to train: every weight is frozen. Unfreeze some, or pass a peft_config.")
        self._snapshot = snapshot = read_snapshot(checkpoint) if checkpoint else None
        plan = None
        if self.args.chunk_tuning and snapshot:
            plan = planning.resumed_plan(self, steps, snapshot)
        elif self.args.chunk_tuning:
            plan = planning.plan_chunks(self, steps)
        self.chunk_plan = plan
        sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        chunked = plan is not None and engine_runs(self.model, plan.chunk_num, sharded=sharded)
        if checkpoint and chunked != (snapshot is not None):
            kind = "with chunk updates" if snapshot else "without chunk state (chunk_tuning=false or save_only_model)"
            raise InputError(
                f"{checkpoint} was written {kind}, so this run cannot go on from it. Resume with the settings it was "
                "trained with, or start a new run with the checkpoint as its model."
            )
        split = parallel.splits_weights(self)
        self._weight_watch.watch([] if split else list(weights.values()), plan.cycle_steps if plan else 1)
        if not (checkpoint or self._has_trained):  # the settings may have changed since the constructor
            self._derive_learning_rate()
        self._has_trained = True
        if plan and chunked:
            self._open_engine(plan)

    def _open_engine(self, plan: ChunkPlan) -> None:
        parallel.refuse_unsupported(self)
        deepspeed_config.hand_optimizer_to_trainer(self)
        self._check_optimizer()
        planning.warn_of_unfinished_cycle(plan)
        self.optimizer, self.model_wrapped = None, self.model  # an earlier `train()` built them on its own slots
        if ddp := self.accelerator.ddp_handler:
            ddp.find_unused_parameters = False  # the slots are always used, in a way that DDP's search misses
        if self._snapshot:
            parallel.require_same_sharding(self, self._snapshot)
            order, steady = self._snapshot.order, self._snapshot.steady
        else:
            order, steady = parallel.from_first_process(self, partial(forward_order, self.model)), self._steady(plan)
        self._layout = self._token_layout() if plan.batch_tokens else None
        self._engine = ChunkEngine(self.model, plan, order, set(self.get_decay_parameter_names(self.model)), steady)

    def _steady(self, plan: ChunkPlan) -> list[str]:
        names = set(self._steady_weights())
        others = [weight for name, weight in planning.trainable(self.model).items() if name not in names]
        return sorted(names) if 1 < plan.chunk_num <= sum(full_shape(weight).numel() for weight in others) else []

    def _after_optimizer(self) -> None:
        if self._engine:
            folder = Path(self.args.output_dir)
            self._engine.start(parallel.make_backend(self), self.args.learning_rate, folder, self._offload_settings)
            if self._snapshot:
                self._snapshot.restore(self._engine)

    def _after_new_rate(self) -> None:
        if self._engine:
            self._engine.set_learning_rate(self.args.learning_rate)

    def _while_saving(self, checkpoint: Path) -> None:
        for name, write in self.checkpoint_files.items() if self.args.should_save else ():
            write(checkpoint / name)
        if self._engine:
            save_snapshot(self._engine, checkpoint, shared_parts=self.args.should_save)
            self.accelerator.wait_for_everyone()

    def _after_last_step(self) -> None:
        engine, self._coverage = self._engine, 1.0
        if engine and engine.backend.sharding:
            engine.fold()
        self._close_engine()
        if engine and self._coverage < 1 and engine.plan.visited(engine.step) != engine.plan.visited(engine.plan.steps):
            warnings.warn(
                f"{1 - self._coverage:.1%} of the weights were left untrained: the run made {engine.step} updates, "
                f"and a cycle takes {engine.plan.cycle_steps}.",
                stacklevel=2,
            )

    def _close_engine(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            self._coverage, self._wait_seconds = engine.coverage, engine.wait_seconds
            engine.close()

    def _check_optimizer(self) -> None:
        if getattr(self.optimizer, "optimizer", self.optimizer) not in (None, self._own_optimizer):
            raise InputError(
                f"A ready-made {type(self.optimizer).__name__} holds the model's own weights, and chunk updates train "
                "a copy of one chunk. Pass optim= or optimizer_cls_and_kwargs= instead, or set chunk_tuning=false."
            )
        given = self.optimizer_cls_and_kwargs
        name = given[0].__name__ if given else f"optim={getattr(self.args.optim, 'value', self.args.optim)}"
        try:
            kind = (given or self.get_optimizer_cls_and_kwargs(self.args, self.model))[0]
        except (ImportError, ValueError) as error:
            raise InputError(f"{name} cannot be used: {error}") from error
        _require_supported(kind, name)

    def _derive_learning_rate(self) -> None:
        if self.args.learning_rate_is_derived:
            self.args.use_derived_rate(choose_learning_rate(self))
        deepspeed_config.fill_learning_rate(self)


def _require_supported(optimizer: type, name: str) -> None:
    if not optimizer_state.is_supported(optimizer):
        raise InputError(
            f"{name} does not work with chunk updates, which need an optimizer that treats each weight on its own. "
            "Use AdamW, SGD, RMSprop, Adagrad or Lion (8-bit and paged forms too), or set chunk_tuning=false."
        )
