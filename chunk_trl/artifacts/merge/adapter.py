"""A saved adapter in memory, and the weightless model that it fits. CURLoRA becomes the equal LoRA here."""

import copy
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftConfig
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from chunk_trl.artifacts.fingerprint.provenance import adapter_settings, method_name
from chunk_trl.artifacts.fingerprint.record import read_fingerprint
from chunk_trl.curlora.export import to_lora
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files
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


@dataclass(frozen=True)
class Adapter:
    folder: Path
    method: str
    settings: dict[str, Any]
    config: Any
    tensors: dict[str, torch.Tensor]
    fingerprint: dict[str, Any] | None
    curlora: tuple[Any, dict[str, torch.Tensor]] | None = None
    """CURLoRA's own config and tensors. `tensors` then lacks the routed experts, whose LoRA form is large."""

    @property
    def is_lora(self) -> bool:
        return type(self.config) is LoraConfig

    @property
    def trained_on(self) -> str:
        """The base, in words for a message."""
        name, revision = self.config.base_model_name_or_path, self.revision
        return f"{name} at revision {revision}" if revision else name or "a model that it does not name"

    @property
    def revision(self) -> str | None:
        return (self.fingerprint and self.fingerprint["base"]["revision"]) or self.config.revision

    def save(self, folder: Path) -> None:
        self.config.save_pretrained(str(folder), auto_mapping_dict=self.config.auto_mapping)
        whole = to_lora(*self.curlora)[1] if self.curlora else self.tensors
        tensors = {key: tensor.contiguous() for key, tensor in whole.items()}
        save_file(tensors, folder / files.ADAPTER_WEIGHTS, metadata={"format": "pt"})


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    path = folder / files.ADAPTER_WEIGHTS
    try:
        if path.is_file():
            return load_file(path)
        if (path := folder / "adapter_model.bin").is_file():
            return torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path} cannot be read ({reason}); copy it again, or use the last checkpoint.") from error
    raise InputError(f"{folder} has no {files.ADAPTER_WEIGHTS}; copy the whole adapter, or use the last checkpoint.")


def read_adapter(folder: Path) -> Adapter:
    if not (folder / files.ADAPTER_CONFIG).is_file():
        raise InputError(
            f"{folder} holds a whole model and no {files.ADAPTER_CONFIG}, so there is nothing to merge; "
            "give it to `chunk-trl check` or `chunk-trl push` as it is."
        )
    stored = files.read_json(folder / files.ADAPTER_CONFIG)
    method = method_name(stored.get("peft_type"))
    if not stored.get("peft_type"):
        raise InputError(f"{folder / files.ADAPTER_CONFIG} names no peft_type; restore it from the run's output.")
    try:
        config: Any = PeftConfig.from_pretrained(str(folder))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder / files.ADAPTER_CONFIG} is not a {method} config that the installed PEFT reads ({error})."
        ) from error
    tensors = _read_tensors(folder)
    if not tensors:
        raise InputError(f"The adapter in {folder} holds no tensors; under ZeRO-3, gather the weights before saving.")
    for key, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise InputError(
                f"{key} in {folder} holds NaN or infinity: the run diverged. Use an earlier checkpoint, or train again "
                "at a lower learning rate."
            )
    curlora = (config, tensors) if method == "CURLoRA" else None
    if curlora:
        config, tensors = to_lora(config, tensors, experts=False)
    return Adapter(folder, method, adapter_settings(stored), config, tensors, read_fingerprint(folder), curlora)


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
