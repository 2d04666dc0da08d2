"""The model that an adapter belongs to, without weights: its class, its config, and its weights' names and shapes."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from chunk_trl.artifacts.merge.adapter import Adapter
from chunk_trl.errors import InputError
from chunk_trl.models.adapted import PREFIX, plain_name

_TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_SIZES_OF_TASK_HEADS = ("score", "classifier", "classification_head", "qa_outputs")


def weight_name(key: str) -> str:
    """The name in the model of the weight that an adapter's tensor would replace."""
    return plain_name(key.removeprefix(PREFIX)).replace(".modules_to_save.", ".")


def embedding_name(model: Any) -> str:
    weight = model.get_input_embeddings().weight
    return next(name for name, other in model.named_parameters() if other is weight)


def _class_names(adapter: Adapter, config: Any) -> Iterator[str | None]:
    yield adapter.fingerprint and adapter.fingerprint.get("architecture")  # type: ignore[misc]
    yield (adapter.config.auto_mapping or {}).get("base_model_class")
    yield _TASKS.get(getattr(adapter.config.task_type, "value", adapter.config.task_type))
    yield from config.architectures or ()


def _build(loader: Any, config: Any) -> Any:
    config = copy.deepcopy(config)
    with torch.device("meta"):
        return loader.from_config(config) if hasattr(loader, "from_config") else loader(config)


def _reach(model: Any, adapter: Adapter) -> int:
    """How many of the adapter's tensors lie in a leaf of the model."""
    leaves = {name.rpartition(".")[0] for name in model.state_dict()}
    paths = (weight_name(key).split(".") for key in adapter.tensors)
    return sum(any(".".join(path[:end]) in leaves for end in range(len(path))) for path in paths)


def _resize(model: Any, adapter: Adapter) -> None:
    """Set the sizes of the vocabulary and of a task head in `model.config` to the adapter's."""
    config = model.config.get_text_config()
    for name, value in (adapter.fingerprint or {}).get("config", {}).items():
        if name == "id2label":
            value = {int(index): label for index, label in value.items()}
            config.label2id = {label: index for index, label in value.items()}
        setattr(config, name, value)
    weights = dict(model.named_parameters(remove_duplicate=False))
    ends = {end.weight for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end is not None}
    labels = model.config.num_labels if adapter.fingerprint is None else None
    for key, tensor in adapter.tensors.items():
        name = weight_name(key)
        if name not in weights or tensor.ndim != 2 or tensor.shape[1] != weights[name].shape[-1]:
            continue
        if weights[name] in ends:
            config.vocab_size = len(tensor)
        elif name.split(".")[0] in _SIZES_OF_TASK_HEADS and len(weights[name]) == labels != len(tensor):
            model.config.num_labels = len(tensor)


def build_skeleton(adapter: Adapter, base_config: Any) -> Any:
    """The adapter's model on the meta device. The base's own class may be another, as under a new task head."""
    candidates = []
    for class_name in dict.fromkeys(filter(None, _class_names(adapter, base_config))):
        loader = getattr(transformers, class_name, None)
        if loader is None or (not hasattr(loader, "from_config") and loader.config_class is not type(base_config)):
            continue
        try:
            model = _build(loader, base_config)
        except ValueError:  # An Auto class that has nothing for this family.
            continue
        candidates.append((reach := _reach(model, adapter), model))
        if reach == len(adapter.tensors):
            break
    if not candidates:
        raise InputError(
            f"transformers has no {adapter.config.task_type} model of the base's type, {base_config.model_type}; "
            f"the adapter was trained on {adapter.trained_on}."
        )
    model = max(candidates, key=lambda candidate: candidate[0])[1]
    _resize(model, adapter)
    model.config.architectures = [type(model).__name__]
    return _build(type(model), model.config)
