"""A saved adapter, read into memory. CURLoRA is turned into the equal LoRA here, so the rest merges LoRA only."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from chunk_trl.artifacts.fingerprint.provenance import adapter_settings, method_name
from chunk_trl.artifacts.fingerprint.record import read_fingerprint
from chunk_trl.curlora.export import to_lora
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files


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
