"""`Passes`: runs each `training_step` under the engine, whatever a subclass has made of that method."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from chunk_trl.chunking.engine import ChunkEngine
from chunk_trl.models.precision import fp32_products
from chunk_trl.trainers.callbacks.watches import LossWatch
from chunk_trl.trainers.token_batches import Batch, Layout, Pass, regroup

_Trainer: Any = object  # stands for the trainer that follows


@contextmanager
def wrapping(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile a call of this method of `owner` goes to `wrapper`, with the method as its first argument.

    Unlike an override, that also encloses the method of a subclass which does not call `super()`.
    """
    own = vars(owner).get(name)
    setattr(owner, name, partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        if own is None:
            vars(owner).pop(name, None)
        else:
            setattr(owner, name, own)


class Passes(_Trainer):
    """The stock loop hands over a step's micro-batches one by one. Regrouped ones all run when the last arrives."""

    loss_watch: LossWatch
    current_gradient_accumulation_steps: float
    _engine: ChunkEngine | None = None
    _layout: Layout | None = None  # set where the step's rows are regrouped by tokens
    _passes: list[Pass] | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with wrapping(self, "training_step", self._take_micro_batch):
            return super().train(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Batch], Any]:
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._passes = self._regroup(batches, items) if batches else None
        return batches, items

    def _regroup(self, batches: list[Batch], items: Any) -> list[Pass] | None:
        if self._engine and self._layout and self._may_regroup(batches, items):
            return regroup(batches, self._layout, self._engine.plan.batch_tokens)
        return None

    @property
    def _passes_in_step(self) -> int:
        return len(self._passes) if self._passes else int(self.current_gradient_accumulation_steps)

    def _token_layout(self) -> Layout | None:
        """How to regroup this trainer's rows. None if that might change its loss."""
        return None

    def _may_regroup(self, batches: list[Batch], items: Any) -> bool:
        return True

    def _keeps_methods_of(self, stock: type) -> bool:
        """Whether the loss is still that of `stock`. A subclass's own may depend on what else is in its batch.

        All processes ask, and get one answer: they must make the same number of passes.
        """
        kept = all(getattr(type(self), name) is getattr(stock, name) for name in ("compute_loss", "training_step"))
        return all(gather_object([kept and "compute_loss" not in vars(self) and self.compute_loss_func is None]))

    def _take_micro_batch(
        self, training_step: Callable[..., Tensor], model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any
    ) -> Tensor:
        if self._passes is None:
            loss = self._run_pass(partial(training_step, model, inputs, *args, **kwargs))
        elif self.accelerator.sync_gradients:
            micro_batches, losses = self.current_gradient_accumulation_steps, []
            for each in self._passes:
                # The trainers divide a loss that is a mean over its batch by this.
                self.current_gradient_accumulation_steps = 1 / each.share if each.share else math.inf
                self.accelerator.sync_gradients = each is self._passes[-1]  # DeepSpeed updates in the pass that syncs
                with nullcontext() if self.accelerator.sync_gradients else self.accelerator.no_sync(model):
                    step = partial(training_step, model, each.inputs, *args, **kwargs)
                    losses.append(self._run_pass(step, each.inputs["input_ids"].numel()))
            self.current_gradient_accumulation_steps, loss = micro_batches, torch.stack(losses).sum()
        else:
            return torch.zeros((), device=self.args.device)
        self.loss_watch.observe(loss)
        return loss

    def _run_pass(self, training_step: Callable[[], Tensor], tokens: int | None = None) -> Tensor:
        if (engine := self._engine) is None:
            with fp32_products(self.model):
                return training_step()

        def backward(stock: Callable[..., None], loss: Tensor, **options: Any) -> None:
            stock(anchored(loss), **options)

        from_anchor = wrapping(self.accelerator, "backward", backward)
        with fp32_products(self.model), engine.passing(tokens) as anchored, from_anchor:
            return training_step()
