"""Small chunked runs, and the same training done with plain autograd."""

import copy

import torch
from datasets import Dataset
from transformers import TrainerCallback
from transformers.trainer_callback import PrinterCallback

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer
from chunk_trl.chunking.order import forward_order
from chunk_trl.chunking.partition import matrix_shape, partition
from tests.tiny import VOCAB_SIZE, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
QUIET = dict(
    per_device_train_batch_size=2,
    train_sampling_strategy="sequential",
    learning_rate=1e-2,
    bf16=False,
    use_cpu=True,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    activation_checkpointing=False,
)


def make_rows(count=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for _ in range(count):
        ids = torch.randint(3, VOCAB_SIZE, (int(torch.randint(6, 20, (), generator=generator)),), generator=generator)
        rows.append({"input_ids": ids.tolist(), "labels": [-100] * 3 + ids[3:].tolist()})
    return rows


def make_trainer(model, folder, *, rows=None, parts=None, kind=(ChunkSFTTrainer, ChunkSFTConfig), **settings):
    trainer, config = kind
    plain = {"chunk_assist_rank": 0} if config is ChunkSFTConfig else {}
    args = config(str(folder), **{**QUIET, **plain, **settings})
    data = Dataset.from_list(rows or make_rows())
    made = trainer(model, args=args, train_dataset=data, processing_class=TOKENIZER, **(parts or {}))
    made.remove_callback(PrinterCallback)
    return made


def weights_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_same_bits(left, right):
    assert left.keys() == right.keys()
    assert [name for name in left if not torch.equal(left[name], right[name])] == []


class AfterStep(TrainerCallback):
    """Collects `look(model)` after every step."""

    def __init__(self, look=weights_of):
        self.look, self.seen = look, []

    def on_step_end(self, args, state, control, model, **_):
        self.seen.append(self.look(model))


def plain_loss(model, rows):
    total = 0
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum")
    return total / sum(label != -100 for row in rows for label in row["labels"][1:])


def chunk_masks(model, chunk_num, strategy="row"):
    named = dict(model.named_parameters())
    shapes = {name: named[name].shape for name in forward_order(model) if named[name].requires_grad}
    masks = []
    for chunk in partition(shapes, chunk_num, strategy):
        masks.append({piece.name: torch.zeros(shapes[piece.name], dtype=torch.bool) for piece in chunk})
        for piece in chunk:
            masks[-1][piece.name].view(matrix_shape(shapes[piece.name]))[piece.index] = True
    return masks


def reference_steps(start, trainer, make_optimizer, decays=lambda name: True):
    """Yield the weights after each step: whole gradients from autograd, cut afterwards, and a stock optimizer."""
    model, args, plan = copy.deepcopy(start), trainer.args, trainer.chunk_plan
    named, rows, kept = dict(model.named_parameters()), make_rows(), {}
    masks = chunk_masks(model, plan.chunk_num, plan.strategy)
    batch = args.per_device_train_batch_size * args.gradient_accumulation_steps
    for step in range(plan.steps):
        chunk = plan.chunk_at(step)
        if chunk not in kept or (plan.state == "reset" and step % plan.interval == 0):
            parts = {name: named[name].data[mask].requires_grad_() for name, mask in masks[chunk].items()}
            groups = [{"params": [part], "weight_decay": args.weight_decay * decays(n)} for n, part in parts.items()]
            kept[chunk] = parts, make_optimizer(groups)
        parts, optimizer = kept[chunk]
        model.zero_grad()
        plain_loss(model, rows[step * batch : (step + 1) * batch]).backward()
        for name, part in parts.items():
            whole = named[name].grad
            part.grad = torch.zeros_like(part) if whole is None else whole[masks[chunk][name]]
        torch.nn.utils.clip_grad_norm_(parts.values(), args.max_grad_norm or torch.inf)
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * (1 - step / plan.steps)
        optimizer.step()
        for name, part in parts.items():
            named[name].data[masks[chunk][name]] = part.data
        yield weights_of(model), masks[chunk]
