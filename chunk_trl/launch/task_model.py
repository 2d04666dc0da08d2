"""The model of a task recipe: what is known of it from its config, its head, its adapter and how it generates."""

import copy
import json
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, PeftType, get_peft_model
from torch import nn
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from chunk_trl.errors import InputError
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.model import load_model
from chunk_trl.launch.source import Source, hub_options
from chunk_trl.model_folder.files import FINGERPRINT, read_json
from chunk_trl.models.adapted import unwrapped
from chunk_trl.models.adapters.targets import aim_adapter
from chunk_trl.models.heads import task_head
from chunk_trl.tasks.labels import has_names
from chunk_trl.tasks.sequences import SequenceTask
from chunk_trl.tasks.task import Frame, Task

FORMAT_VERSION = 1
LABELS = "labels.json"
_TASK_TYPES = {
    AutoModelForSequenceClassification: ("SEQ_CLS", "ForSequenceClassification"),
    AutoModelForTokenClassification: ("TOKEN_CLS", "ForTokenClassification"),
    AutoModelForQuestionAnswering: ("QUESTION_ANS", "ForQuestionAnswering"),
    AutoModelForSeq2SeqLM: ("SEQ_2_SEQ_LM", None),
    AutoModelForCausalLM: ("CAUSAL_LM", None),
}


def _read_config(source: Source) -> PreTrainedConfig:
    """An adapter has no config.json. Its fingerprint names its labels, or for virtual tokens labels.json does."""
    config = source.config()
    for name in (FINGERPRINT, LABELS) if source.adapter else ():
        if file := source.named.file(name):
            with suppress(InputError, KeyError):
                record = read_json(file)
                names = record.get("config", record)["id2label"]
                _name_labels(config, [names[number] for number in sorted(names, key=int)])
                break
    return config


class TaskModel:
    """Building it reads only the config. `auto_class=None` is a language model, encoder-decoder or causal."""

    def __init__(
        self, flags: Flags, peft_config: PeftConfig | None, tokenizer: PreTrainedTokenizerBase, auto_class: Any
    ) -> None:
        self._flags, self._peft_config, self._tokenizer = flags, peft_config, tokenizer
        self._trains, source = flags.trains, Source(flags)
        self.config, self._adapter = config, adapter = _read_config(source), source.adapter
        self.auto_class = auto_class or (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM)
        self.task_type, self._head_class = _TASK_TYPES[self.auto_class]
        self._check_kind()
        if peft_config:
            peft_config.task_type = self.task_type
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token

        settings = vars(peft_config) if peft_config else adapter or {}
        self.virtual_tokens = settings.get("num_virtual_tokens") or 0
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        if positions and positions - 2 == tokenizer.model_max_length:
            positions -= 2  # RoBERTa counts its positions from 2
        labels = tuple(label for _, label in sorted((config.id2label or {}).items()))
        of_this_kind = any(name.endswith(self._head_class or " ") for name in config.architectures or ())
        has_head = has_names(labels) if adapter else of_this_kind
        self.frame = Frame(
            tokenizer,
            positions=positions - self.virtual_tokens if positions and positions > 0 else None,
            shift=0 if settings.get("peft_type") == PeftType.PREFIX_TUNING else self.virtual_tokens,
            encoder_decoder=config.is_encoder_decoder,
            labels=labels if has_head else (),
        )

    def fit(self, task: Task) -> None:
        """Give the config the task's labels, once the data has been read."""
        text_config = self.config.get_text_config()
        if getattr(text_config, "pad_token_id", None) is None:
            text_config.pad_token_id = self._tokenizer.pad_token_id  # a causal classifier reads the token before it
        if task.labels is None:
            if self.task_type == "QUESTION_ANS":
                self.config.num_labels = 2  # start and end, also where the checkpoint was a classifier's
            return
        old, listed = self.frame.labels, ", ".join(self.frame.labels)
        if not old and not (self._trains or (self._adapter and task.labels)):
            raise InputError(
                f"{self._flags.model.model_name_or_path} has no head with labels to score. Train it first."
            )
        if old and list(old) != task.labels and (has_names(old) or len(old) != len(task.labels)):
            if self._adapter or not self._trains:
                fix = "Merge it (`chunk-trl merge`) to train a new head" if self._trains else "Train it on these first"
                raise InputError(
                    f"The data's labels are {', '.join(task.labels)}, and the model's are {listed}. {fix}, or give "
                    "data with the model's labels."
                )
            warnings.warn(f"The model's labels ({listed}) are not the data's: it gets a new head.", stacklevel=1)
        _name_labels(self.config, task.labels)
        if self.task_type == "SEQ_CLS":
            self.config.problem_type = "regression" if len(task.labels) == 1 else "single_label_classification"

    def load(self, task: Task) -> Any:
        head: dict[str, Any] = {"settle_head": self._settle_head} if self._head_class else {}
        if head and (self._flags.model.load_in_4bit or self._flags.model.load_in_8bit):
            head["unquantized"] = _head_names(self._without_weights())  # it trains whole
        model = load_model(self._flags, self._tokenizer, self.auto_class, config=self.config, **head)
        base = unwrapped(model)
        if self.task_type != "CAUSAL_LM":
            # Their losses are means over one batch. Unless told so, Trainer adds up accumulated batches instead.
            base.accepts_loss_kwargs = False
        if isinstance(task, SequenceTask):
            self._set_generation(base.generation_config, task)
        return _with_adapter(model, self._peft_config) if self._peft_config else model

    def save_labels(self, folder: Path) -> None:
        if self.virtual_tokens and self._trains and self.task_type.endswith("_CLS"):
            record = {"format_version": FORMAT_VERSION, "id2label": self.config.id2label}
            (folder / LABELS).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")

    def _without_weights(self) -> nn.Module:
        trusted = hub_options(self._flags)["trust_remote_code"]
        with torch.device("meta"):
            return self.auto_class.from_config(copy.deepcopy(self.config), trust_remote_code=trusted)

    def _check_kind(self) -> None:
        name = self._flags.model.model_name_or_path
        if not self._tokenizer.is_fast:
            raise InputError(f"{name} has no fast tokenizer (tokenizer.json), and the task recipes need its offsets.")
        # An encoder loads as a causal model too, but then sees the very tokens that it is asked for.
        masked = type(self.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(self.config, "is_decoder", False)
        if self.task_type == "CAUSAL_LM" and (masked or self.config.is_encoder_decoder):
            raise InputError(f"{name} ({self.config.model_type}) is not a causal model, which this recipe needs.")
        if self._adapter and self._adapter.get("task_type") not in (None, self.task_type):
            raise InputError(
                f"{name} is an adapter for {self._adapter['task_type']}, and this recipe trains {self.task_type}. "
                "Run `chunk-trl merge` on it first."
            )
        if (asked := self._flags.given.get("lora_task_type", self.task_type)).upper() != self.task_type:
            warnings.warn(
                f"--TaskType {asked} is not used: this recipe and model make it {self.task_type}.", stacklevel=1
            )

    def _settle_head(self, model: Any, missing: list[str]) -> list[str]:
        self._require_backbone(model, missing)
        head = _head_names(model)
        new = [name for name in missing if name.startswith(tuple(f"{module}." for module in head))]
        if new and not (self._trains or self._adapter):
            raise InputError(
                f"{self._flags.model.model_name_or_path} has no trained head for this task ({new[0]} is missing), so "
                "--do_train false would score random numbers. Train it first."
            )
        labels = [label for _, label in sorted(self.config.id2label.items())]
        other_task = not self.frame.labels and self.task_type != "QUESTION_ANS"
        if not self._adapter and (other_task or (has_names(self.frame.labels) and list(self.frame.labels) != labels)):
            # A last layer of the right size has loaded, though its rows may stand for other labels.
            for name, layer in model.named_modules():
                last = isinstance(layer, nn.Linear) and layer.out_features == len(labels)
                if last and name.partition(".")[0] in head and f"{name}.weight" not in new:
                    nn.init.normal_(layer.weight, std=0.02)
                    if layer.bias is not None:
                        nn.init.zeros_(layer.bias)
        return [name for name in missing if name not in new]

    def _require_backbone(self, model: Any, missing: list[str]) -> None:
        """The QA classes of Llama and Qwen name their backbone otherwise than the family's own checkpoints do."""
        backbone = {name for name, _ in model.named_parameters() if name.startswith(f"{model.base_model_prefix}.")}
        if self.task_type == "QUESTION_ANS" and backbone and backbone <= set(missing):
            raise InputError(
                f"transformers' {type(model).__name__} finds none of its weights in "
                f"{self._flags.model.model_name_or_path}, which names them otherwise. Use `chunk-trl tasks --task_name "
                "squad`, where the model writes its answers. Or save the backbone alone, with "
                "AutoModel.from_pretrained(...).save_pretrained(DIR), put the tokenizer there too, and give that."
            )

    def _set_generation(self, generation: Any, task: SequenceTask) -> None:
        """Set on the model, so that the saved one writes as it was scored."""
        args, stops = self._flags.training, generation.eos_token_id
        stops = [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
        generation.eos_token_id = list(dict.fromkeys([*stops, self._tokenizer.eos_token_id]))
        generation.pad_token_id = self._tokenizer.pad_token_id
        generation.max_new_tokens, generation.max_length = args.generation_max_length or task.target_limit, None
        generation.num_beams = args.generation_num_beams or generation.num_beams
        generation.do_sample, generation.use_cache = False, True
        for name in ("temperature", "top_k", "top_p", "min_p", "typical_p"):
            setattr(generation, name, None)
        if generation.num_beams in (None, 1):
            generation.early_stopping = generation.length_penalty = None
        args.generation_max_length = None  # Trainer would count the prompt in it


def _name_labels(config: Any, labels: list[str]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: number for number, label in enumerate(labels)}


def _head_names(model: nn.Module) -> list[str]:
    head = [module for module in task_head(model) if any(True for _ in module.parameters())]
    return [name for name, module in model.named_modules() if module in head]


def _with_adapter(model: Any, peft_config: Any) -> PeftModel:
    """The head trains whole beside the adapter, and is saved with it."""
    peft_config, head = copy.deepcopy(peft_config), _head_names(model)
    if head:
        peft_config.modules_to_save = list(dict.fromkeys([*(peft_config.modules_to_save or ()), *head]))
    peft_config = aim_adapter(peft_config, model)
    if peft_config.is_prompt_learning and model.config.model_type == "distilbert":  # whose names PEFT does not know
        peft_config.token_dim, peft_config.num_attention_heads = model.config.dim, model.config.n_heads
    adapted = get_peft_model(model, peft_config)
    if peft_config.is_prompt_learning:
        _require_effect(adapted)
    return adapted


def _require_effect(model: PeftModel) -> None:
    """A prefix is a key-value cache. Most encoders keep none, and some take it without a word and ignore it."""
    tokens = torch.full((1, 3), 3, device=model.device)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    inputs |= {"decoder_input_ids": tokens} if model.active_peft_config.task_type == "SEQ_2_SEQ_LM" else {}
    try:
        outputs = model(**inputs)[0]
        weights = [weight for weight in model.prompt_encoder.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(outputs.float().sum(), weights, allow_unused=True)
        problem = None if any(gradient is not None for gradient in gradients) else "the model ignores it"
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
        problem = " ".join(str(error).split())[:200]
    if problem:
        method = model.active_peft_config.peft_type.value.lower()
        raise InputError(
            f"--peft_type {method} does not work on {type(unwrapped(model)).__name__} ({problem}). "
            f"Use {'p_tuning, prompt_tuning or ' * (method == 'prefix_tuning')}lora."
        )
