"""Which weights an adapter is merged into, if its base was quantized on loading: the float ones, or those it saw."""

from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from chunk_trl.artifacts.fingerprint.distance import float_base_serves, quantization_gap
from chunk_trl.artifacts.merge.adapter import Adapter
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files
from chunk_trl.model_folder.shards import Stored
from chunk_trl.models.towers import lies_in, towers

FLOAT, QUANTIZED = BASE_WEIGHTS = ("float", "quantized")


@dataclass(frozen=True)
class Quantization:
    """How bitsandbytes held the base in training. `layers` names the weights, and None means those of a recipe."""

    bits: str
    dtype: str | None = None
    quant_type: str = "nf4"
    double_quant: bool = False
    layers: tuple[str, ...] | None = None

    def weights_in(self, model: PreTrainedModel) -> dict[str, bool]:
        """The names of the weights that were quantized, and whether each is stored transposed."""
        spared = {model.get_output_embeddings()}
        linear = {
            f"{name}.weight": isinstance(module, Conv1D)
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module not in spared
        }
        if self.layers is None:
            parts = towers(model)
            return {name: turned for name, turned in linear.items() if not lies_in(name, parts)}
        return {name: turned for name, turned in linear.items() if name in self.layers}

    def bytes_of(self, model: PreTrainedModel) -> int:
        """What the weights of this float model take once quantized. A block of 64 in 4 bits has a scale."""
        each, quantized = 1 if self.bits == "8-bit" else (33 if self.double_quant else 36) / 64, self.weights_in(model)
        return int(sum(w.numel() * each if name in quantized else w.nbytes for name, w in model.named_parameters()))

    def config_for(self, model: PreTrainedModel, compute_dtype: torch.dtype) -> BitsAndBytesConfig:
        quantized = self.weights_in(model)
        linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D))
        return BitsAndBytesConfig(
            load_in_8bit=self.bits == "8-bit",
            load_in_4bit=self.bits == "4-bit",
            llm_int8_skip_modules=[name for name in linear if f"{name}.weight" not in quantized],
            bnb_4bit_quant_type=self.quant_type,
            bnb_4bit_use_double_quant=self.double_quant,
            bnb_4bit_compute_dtype=compute_dtype,
        )

    def round_trip(self, weight: torch.Tensor, transposed: bool) -> torch.Tensor:
        """The values that training computed with, in fp32."""
        from bitsandbytes import functional

        values = (weight.T if transposed else weight).to(getattr(torch, self.dtype) if self.dtype else weight.dtype)
        if self.bits == "8-bit":
            codes, scales, _ = functional.int8_vectorwise_quant(values.contiguous().half())
            values = functional.int8_vectorwise_dequant(codes, scales)
        else:
            settings: dict[str, Any] = dict(quant_type=self.quant_type, compress_statistics=self.double_quant)
            values = functional.dequantize_4bit(*functional.quantize_4bit(values.contiguous(), **settings))
        return (values.T if transposed else values).float().contiguous()


@dataclass(frozen=True, kw_only=True)
class Requantized(Stored):
    """A float weight on disk that reads as training saw it. One such weight is in memory at a time."""

    quantization: Quantization
    transposed: bool

    def read(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        return _whole(self)[start:stop].clone()


@lru_cache(maxsize=1)
def _whole(weight: Requantized) -> torch.Tensor:
    return weight.quantization.round_trip(Stored.read(weight).view(weight.shape), weight.transposed).flatten()


def forget_last_weight() -> None:
    _whole.cache_clear()


def choose_base_weights(adapter: Adapter, asked: str | None) -> tuple[Quantization | None, list[str], list[str]]:
    """How to quantize the float base before the merge, or None to take it as it is; then notes and warnings."""
    fingerprint, quantization = adapter.fingerprint, quantization_of_training(adapter.folder, adapter.fingerprint)
    bits = quantization.bits if quantization else fingerprint and fingerprint["quantization"]
    if asked == QUANTIZED and quantization is None:
        raise InputError(f"{adapter.folder} has no record of how its base was quantized; leave out --base_weights.")
    if not bits:
        return None, [], []
    trained, serves = f"The adapter was trained on a base in {bits} precision", float_base_serves(fingerprint)
    if quantization and (asked == QUANTIZED or not (asked or serves)):
        if find_spec("bitsandbytes") is None:
            raise InputError(f"{trained}, and a merge into those weights needs `pip install bitsandbytes`.")
        return quantization, [f"{trained}, and is merged into those weights, dequantized.{_evidence(fingerprint)}"], []
    note = f"{trained}, and is merged into the original float weights.{_evidence(fingerprint)}"
    doubt = f"Nothing shows that the float weights serve as well as the {bits} ones; evaluate the merged model."
    return None, [note], [] if serves else [doubt]


def _evidence(fingerprint: dict[str, Any] | None) -> str:
    if fingerprint is None or (measured := quantization_gap(fingerprint)) is None:
        return ""
    text = f" The float weights leave a gap of {measured[0]:.3g} nats, and training moved the model {measured[1]:.3g}."
    if losses := (fingerprint.get("quantized") or {}).get("losses"):
        text += f" The loss is {losses['float']:.4g} on them, and {losses['quantized']:.4g} on the quantized ones."
    return text


def quantization_of_training(folder: Path, fingerprint: dict[str, Any] | None) -> Quantization | None:
    """From the fingerprint. For a checkpoint, or a folder of an earlier release, from its recipe's flags."""
    fingerprint, folder = fingerprint or {}, folder.resolve()
    if held := fingerprint.get("quantized"):
        return Quantization(fingerprint["quantization"], **held["settings"], layers=tuple(held["layers"]))
    record = (folder.parent if folder.name.startswith("checkpoint-") else folder) / files.RUN_RECORD
    flags = files.read_json(record).get("flags", {}) if record.is_file() else {}
    # With 8 bits the live model rounds its inputs too, so an older fingerprint could not check such a merge.
    if (
        not (flags.get("load_in_4bit") or flags.get("load_in_8bit"))
        or fingerprint.get("quantization", "4-bit") != "4-bit"
    ):
        return None
    return Quantization(
        bits="4-bit" if flags.get("load_in_4bit") else "8-bit",
        dtype=fingerprint.get("dtype"),
        quant_type=flags.get("bnb_4bit_quant_type", "nf4"),
        double_quant=bool(flags.get("use_bnb_nested_quant")),
    )
