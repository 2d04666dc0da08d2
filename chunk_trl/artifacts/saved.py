"""A finished model as a user names it: a folder or a Hub id, whole or an adapter. Find it, its base, and load it."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from peft import PeftModel, load_peft_weights

from chunk_trl.artifacts.base import SAMPLE, differing
from chunk_trl.artifacts.fingerprint import provenance
from chunk_trl.artifacts.fingerprint.probe import as_list, end_of_turn
from chunk_trl.artifacts.fingerprint.record import read_fingerprint
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files, shards
from chunk_trl.model_folder.source import Base, is_hub_id, loading, locate
from chunk_trl.models.own_class import auto_class

_BESIDE_WEIGHTS = (*files.TOKENIZER, *files.PROCESSOR, files.GENERATION_CONFIG, files.FINGERPRINT, files.CARD)
_FP32_SHARE = 0.4  # of free memory; a comparison may hold two models


@dataclass(frozen=True)
class SavedModel:
    name: str
    folder: Path
    commit: str | None = None
    """None for a local folder."""
    under: "SavedModel | None" = None
    """The model that an adapter is applied to."""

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
            return find_model(named, what="--base")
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

    def load(self) -> Any:
        """For inference, on the GPUs as far as they have room. On a CPU, in fp32 if memory allows: that is faster."""
        config, whole = self.config(), self.whole
        on_gpu, dtype = torch.accelerator.is_available(), None
        if not on_gpu and getattr(config, "quantization_config", None) is None:
            size = sum(file.stat().st_size for file in map(whole.folder.joinpath, shards.weight_files(whole.folder)))
            dtype = torch.float32 if 2 * size < _FP32_SHARE * psutil.virtual_memory().available else None
        options = dict(dtype=dtype or "auto", device_map="auto" if on_gpu else None, use_kernels=False)
        with _loading(self.name):
            loader = auto_class(config, load_peft_weights(str(self.folder), device="cpu") if self.under else ())
        with _loading(whole.name):
            model, report = loader.from_pretrained(whole.folder, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{whole.name} lacks {len(missing)} of its tensors, such as {missing[0]}, and they would be random "
                "numbers; copy or download it again."
            )
        return self._with_adapter(model).eval() if self.under else model

    def _with_adapter(self, model: Any) -> Any:
        fingerprint, weights = read_fingerprint(self.folder), model.state_dict()
        at_hand = {name: weight.flatten()[:SAMPLE] for name, weight in weights.items() if not weight.is_meta}
        if changed := differing(fingerprint["base"]["marks"] if fingerprint else {}, at_hand.get):
            raise InputError(
                f"{self.whole.name} is not the model that the adapter {self.name} was trained on: {changed[0]} "
                "differs. Give that model, as it was then, with --base."
            )
        rows = fingerprint["config"].get("vocab_size", 0) if fingerprint else len(self.tokenizer())
        if rows > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(rows, mean_resizing=False)
        with _loading(self.name):
            return PeftModel.from_pretrained(model, self.folder)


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
