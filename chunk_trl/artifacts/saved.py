"""A finished model as a user names it: a folder or a Hub id, whole or an adapter. Find it, its base, and load it."""

import os
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from peft import PeftModel, load_peft_weights

from chunk_trl.artifacts.base import SAMPLE, differing
from chunk_trl.artifacts.fingerprint import provenance
from chunk_trl.artifacts.fingerprint.probe import as_list, end_of_turn
from chunk_trl.artifacts.fingerprint.record import read_fingerprint, rewrites_base
from chunk_trl.artifacts.merge.quantized import Quantization, quantization_of_training
from chunk_trl.artifacts.placement import Room, device_map, free_room, load_placed
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files, shards
from chunk_trl.model_folder.source import Base, is_hub_id, loading, locate
from chunk_trl.models.adapters.internals import prevent_repacking
from chunk_trl.models.own_class import auto_class, dequantizing, on_meta
from chunk_trl.models.vision import Vision, takes_images

_BESIDE_WEIGHTS = (*files.TOKENIZER, *files.PROCESSOR, files.GENERATION_CONFIG, files.FINGERPRINT, files.CARD)
_FP32_SHARE = 0.4  # of free memory; a comparison may hold two models
_FOUR_BITS = Quantization("4-bit", double_quant=True)
_RUN_ON_FOUR_BITS = ("LORA", "CURLORA")


@dataclass(frozen=True)
class SavedModel:
    name: str
    folder: Path
    commit: str | None = None
    """None for a local folder."""
    under: "SavedModel | None" = None
    """The model that an adapter is applied to."""
    quantization: Quantization | None = field(default=None, compare=False)
    """How a whole model's float weights are quantized on loading."""

    @property
    def whole(self) -> "SavedModel":
        return self.under or self

    def config(self) -> Any:
        """Refuses a model that does not continue text."""
        with _loading(self.whole.name):
            config = transformers.AutoConfig.from_pretrained(self.whole.folder, trust_remote_code=False)
        task = self.under and files.read_json(self.folder / files.ADAPTER_CONFIG).get("task_type")
        name = (config.architectures or [config.model_type])[0]
        generates = not hasattr(transformers, name) or getattr(transformers, name).can_generate()
        if config.is_encoder_decoder or not generates or task not in (None, "CAUSAL_LM"):
            raise InputError(
                f"{self.name} is a {task or name} model, and this command takes a causal language model. Ask it with "
                "`chunk-trl check --prompt`, or score it with its recipe and --do_train false."
            )
        return config

    def positions(self) -> int:
        """How many tokens the model can hold."""
        return getattr(self.config().get_text_config(), "max_position_embeddings", None) or 2**31

    def tokenizer(self) -> Any:
        owner = self if files.has_tokenizer(self.folder) else self.whole
        if not files.has_tokenizer(owner.folder):
            raise InputError(f"{self.name} has no tokenizer; copy the tokenizer's files from the run's output.")
        with _loading(owner.name):
            return transformers.AutoTokenizer.from_pretrained(owner.folder, trust_remote_code=False)

    def vision(self) -> Vision:
        """Its processor, which has the run's limit on pixels."""
        if not takes_images(self.config()):
            raise InputError(f"{self.name} takes no images. Give a model that does, or only text.")
        owner = self if any((self.folder / name).is_file() for name in files.PROCESSOR) else self.whole
        with loading(owner.name, "The processor of"):
            return Vision.load(owner.folder, trust_remote_code=False)

    def taught_stops(self, tokenizer: Any) -> list[int]:
        """The tokens that ended answers in training or, for another tool's model, that its template ends one with."""
        fingerprint = read_fingerprint(self.folder)
        if fingerprint and fingerprint["tokenizer"]["stop_token_ids"]:
            return fingerprint["tokenizer"]["stop_token_ids"]
        try:
            return as_list(end_of_turn(tokenizer))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(
                f"The chat template of {self.name} fails ({error}); copy chat_template.jinja from the run's output."
            ) from error

    def stops(self, tokenizer: Any) -> list[int]:
        """Every token that ends an answer: those taught, and then the generation config's."""
        paths = (model.folder / files.GENERATION_CONFIG for model in (self, self.whole))
        settings = next((files.read_json(path) for path in paths if path.is_file()), {})
        return list(dict.fromkeys([*self.taught_stops(tokenizer), *as_list(settings.get("eos_token_id"))]))

    def base(self, named: str | None = None) -> "SavedModel":
        """The model `named`, or else the one that the run started from."""
        if named:
            found = find_model(named, what="--base")
            return self.under if self.under and found.folder.samefile(self.under.folder) else found
        if self.under:
            return self.under
        return _recorded(*self.recorded_base(), self.name)

    def recorded_base(self) -> tuple[str | None, str | None]:
        """Its folder or Hub id, and its revision."""
        if self.under:
            return self.under.name, self.under.commit
        for record in (read_fingerprint(self.folder), files.read_record(self.folder / files.MERGE_RECORD)):
            if record and (record["base"]["name"] or record["base"].get("from_scratch")):
                return record["base"]["name"], record["base"]["revision"]
        # The records above are public, and so hold no local path. A repo on the Hub may not point at one either.
        if self.commit is None and (self.folder / files.RUN_RECORD).is_file():
            flags = files.read_json(self.folder / files.RUN_RECORD).get("flags", {})
            return flags.get("model_name_or_path"), flags.get("model_revision")
        named = provenance.card_metadata(self.folder / files.CARD).get("base_model")
        named = named[0] if isinstance(named, list) and len(named) == 1 else named
        return named if is_hub_id(named) else None, None

    def base_file(self, name: str) -> Path | None:
        """One of the base's files, if it can be had. The base's weights are not downloaded."""
        base, revision = self.recorded_base()
        return None if base is None else Base(base, Path(base), revision if is_hub_id(base) else None).file(name)

    def in_precision(self, load_in_4bit: bool | None, room: Room = ()) -> "SavedModel":
        """In 4 bits, or as stored. With None: quantized as in training, or else in 4 bits if only they fit `room`."""
        if load_in_4bit is False or self.whole.quantization or self._is_stored_quantized():
            return self
        trained = self.under and quantization_of_training(self.folder, read_fingerprint(self.folder))
        if trained and (load_in_4bit is None or trained.bits == "4-bit"):
            return self._quantized(trained, f"{self.name} was trained on a {trained.bits} base, and is loaded on one.")
        adapter = files.read_json(self.folder / files.ADAPTER_CONFIG) if self.under else {}
        is_suited = not adapter or (adapter.get("peft_type") in _RUN_ON_FOUR_BITS and not rewrites_base(adapter))
        if load_in_4bit and not is_suited:
            raise InputError(f"--load_in_4bit: the adapter {self.name} needs float weights. Merge it first.")
        if load_in_4bit:
            return self._quantized(_FOUR_BITS)
        if not (room and is_suited) or device_map(self._bytes(), room):
            return self
        if not device_map(self._bytes(_FOUR_BITS), room):
            return self
        if find_spec("bitsandbytes") is None:
            print(f"{self.name} would fit the GPU in 4 bits, after `pip install bitsandbytes`.", file=sys.stderr)
            return self
        return self._quantized(_FOUR_BITS, f"{self.name} fits the GPU only in 4 bits, which can change its answers.")

    def _quantized(self, quantization: Quantization, reason: str | None = None) -> "SavedModel":
        if find_spec("bitsandbytes") is None:
            why = reason or "--load_in_4bit quantizes the weights."
            raise InputError(f"{why} That needs `pip install bitsandbytes`; or give --load_in_4bit false.")
        if reason:
            print(f"{reason} For the float weights, give --load_in_4bit false.", file=sys.stderr)
        whole = replace(self.whole, quantization=quantization)
        return replace(self, under=whole) if self.under else whole

    def _is_stored_quantized(self) -> bool:
        config = self.config()
        return getattr(config, "quantization_config", None) is not None and not dequantizing(config)

    def _loader(self) -> Any:
        with _loading(self.name):
            return auto_class(self.config(), load_peft_weights(str(self.folder), device="cpu") if self.under else ())

    def _skeleton(self, quantization: Quantization | None) -> Any:
        config = self.config()
        dtype = (quantization and quantization.dtype) or config.dtype or torch.bfloat16
        return on_meta(config, self._loader(), dtype=dtype)

    def _bytes(self, quantization: Quantization | None = None) -> int:
        """Of the weights once they are loaded, an adapter's among them."""
        adapter = self.folder / files.ADAPTER_WEIGHTS
        extra = adapter.stat().st_size if self.under and adapter.is_file() else 0
        if quantization:
            return extra + quantization.bytes_of(self._skeleton(quantization))
        stored = [self.whole.folder / name for name in shards.weight_files(self.whole.folder)]
        if stored and all(map(Path.is_file, stored)) and not dequantizing(self.config()):
            return extra + sum(file.stat().st_size for file in stored)
        return extra + sum(weight.nbytes for weight in self._skeleton(None).parameters())

    def load(self, room: Room | None = None) -> Any:
        """For inference, by default to score with. Without a card, in fp32 if memory allows: that is faster."""
        config, quantization = self.config(), self.whole.quantization
        is_float = not (quantization or self._is_stored_quantized())
        room = free_room(config, scoring=is_float) if room is None else room  # only floats can stream to make room
        size, options = self._bytes(quantization), {"dtype": "auto", **dequantizing(config)}
        if quantization:
            skeleton = self._skeleton(quantization)
            compute = skeleton.dtype if device_map(size, room) else torch.float32
            options = {"dtype": skeleton.dtype, "quantization_config": quantization.config_for(skeleton, compute)}
        elif not room and torch.accelerator.is_available():
            options["device_map"] = "auto"  # streaming is for CUDA
        elif not room and is_float and 2 * size < _FP32_SHARE * psutil.virtual_memory().available:
            options["dtype"] = torch.float32
        loader = self._loader()
        with _loading(self.whole.name):
            model, _, note = load_placed(loader, self.whole.folder, size, room, finish=self._finish, **options)
        if note:
            print(f"{self.name}: {note}", file=sys.stderr)
        return model

    def _finish(self, model: Any, report: dict[str, Any]) -> Any:
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{self.whole.name} lacks {len(missing)} of its tensors, such as {missing[0]}, and they would be "
                "random numbers; copy or download it again."
            )
        prevent_repacking(model)
        return self._with_adapter(model).eval() if self.under else model

    def _with_adapter(self, model: Any) -> Any:
        fingerprint, weights = read_fingerprint(self.folder), model.state_dict()
        floats = {name: weight for name, weight in weights.items() if weight.is_floating_point() and not weight.is_meta}
        at_hand = {name: weight.flatten()[:SAMPLE] for name, weight in floats.items()}
        if changed := differing(fingerprint["base"]["marks"] if fingerprint else {}, at_hand.get):
            raise InputError(
                f"{self.whole.name} is not the model that the adapter {self.name} was trained on: {changed[0]} "
                "differs. Give that model, as it was then, with --base."
            )
        rows = fingerprint["config"].get("vocab_size", 0) if fingerprint else len(self.tokenizer())
        if rows > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(rows, mean_resizing=False)
        with _loading(self.name):
            return PeftModel.from_pretrained(model, self.folder, torch_device="cpu")


def find_model(
    name: str | os.PathLike[str], *, base: str | None = None, revision: str | None = None, what: str = "The model"
) -> SavedModel:
    """A Hub id is downloaded. An adapter lies on `base` if it was trained on that, or if its own base is gone."""
    name = os.fspath(name)
    repo = locate(name, revision, what)
    if repo.commit:
        with _loading(name):
            _download(repo)
    folder = files.model_folder(repo.folder)
    found = SavedModel(name, folder, repo.commit)
    if not files.is_adapter(folder):
        return found
    config, fingerprint = files.read_json(folder / files.ADAPTER_CONFIG), read_fingerprint(folder)
    pinned = (fingerprint and fingerprint["base"]["revision"]) or config.get("revision")
    try:
        under = _recorded(config.get("base_model_name_or_path"), pinned, name)
    except InputError:
        if not base:
            raise
        under = find_model(base, what="--base")
    return SavedModel(name, folder, found.commit, under)


def _download(repo: Base) -> None:
    whole = (repo.folder / files.CONFIG).is_file()
    if not (repo.checkpoint() if whole else repo.file(files.ADAPTER_WEIGHTS)):
        repo.file(files.PICKLES[0] if whole else "adapter_model.bin")
    for companion in _BESIDE_WEIGHTS:
        repo.file(companion)


def _recorded(name: str | None, revision: str | None, tuned: str) -> SavedModel:
    if not name:
        raise InputError(f"{tuned} has no record of the model that it was tuned from; name that with --base.")
    try:
        return find_model(name, revision=revision, what="It")
    except InputError as error:
        raise InputError(f"The base of {tuned} is not where its run had it; name it with --base. {error}") from error


def _loading(name: str) -> AbstractContextManager[None]:
    return loading(name, "The model", RuntimeError)  # which is how torch refuses a tensor of another shape
