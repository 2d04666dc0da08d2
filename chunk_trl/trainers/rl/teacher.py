"""Distillation's teacher: its files, whether it has the student's vocabulary, and loading it in 4 bits or streamed."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoTokenizer, BitsAndBytesConfig, PreTrainedModel, PreTrainedTokenizerBase

from chunk_trl.errors import InputError
from chunk_trl.model_folder.files import ADAPTER_CONFIG
from chunk_trl.model_folder.source import Base, loaded_base, loading, locate
from chunk_trl.model_folder.working_copies import leave_files
from chunk_trl.models.own_class import AutoLanguageModel, on_meta, read_config
from chunk_trl.models.precision import autocast_dtype
from chunk_trl.models.split_weights import local_part
from chunk_trl.models.towers import expose_backbone
from chunk_trl.models.unasked import without_hub_kernels
from chunk_trl.planner.advice import NF4_BITS
from chunk_trl.planner.job import Teacher
from chunk_trl.trainers.checkpoints.digests import digest_value
from chunk_trl.trainers.rl.reference import in_files
from chunk_trl.trainers.workload import can_stay_in_files, describe_machine

FLAG = "--teacher_model_name_or_path"
NO_TEACHER = f"{FLAG} is missing. Give a larger model that has the student's tokenizer."
_SAME_FAMILY = "Distillation compares the two token by token, so take a teacher of the student's family"
_MOST_SHARE = 0.5  # of the device's memory: without a plan, a larger teacher streams
_DIGESTED_VALUES = 256  # of each weight


@dataclass(frozen=True)
class NamedTeacher:
    """A folder or a Hub id. `options` are those of `from_pretrained`."""

    name_or_path: str
    options: dict[str, Any]
    in_4bit: bool

    @cached_property
    def base(self) -> Base:
        base = locate(self.name_or_path, self.options["revision"], FLAG)
        if (base.folder / ADAPTER_CONFIG).is_file():
            raise InputError(f"{FLAG} {self.name_or_path} is an adapter. Run `chunk-trl merge` on it first.")
        return base

    @cached_property
    def config(self) -> Any:
        with loading(self.name_or_path, FLAG):
            return read_config(self.base.name, **self.options)

    @cached_property
    def described(self) -> Teacher:
        stated = self.options.get("quantization_config") or getattr(self.config, "quantization_config", None) or {}
        stated = stated if isinstance(stated, Mapping) else stated.to_dict()
        bits = 8 if stated.get("load_in_8bit") else stated.get("bits")
        asked = self.options.get("dtype")
        dtype = self.config.dtype if asked == "auto" else getattr(torch, asked) if isinstance(asked, str) else asked
        bits = NF4_BITS if self.in_4bit or stated.get("load_in_4bit") else bits
        return Teacher(self.config, dtype, bits, self.options["trust_remote_code"])

    def load(self, args: Any, student_rows: int) -> PreTrainedModel:
        """Rows of its head beyond the student's are padding, which a family's sizes differ in, and are cut off."""
        dtype = self.described.dtype_under(autocast_dtype(args))
        options = self.options | {"dtype": dtype}
        if self.in_4bit:
            if find_spec("bitsandbytes") is None:
                raise InputError("--teacher_load_in_4bit needs bitsandbytes: run `pip install bitsandbytes`.")
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )

        def read(**place: Any) -> PreTrainedModel:
            with loading(self.name_or_path, FLAG), without_hub_kernels(options):
                model, report = AutoLanguageModel.from_pretrained(
                    self.base.name, output_loading_info=True, **place | options
                )
            if missing := sorted(report["missing_keys"]):
                raise InputError(
                    f"{FLAG} {self.name_or_path} lacks {len(missing)} of the tensors of a {type(model).__name__}, such "
                    f"as {missing[0]}, and would teach from random numbers. Give a complete language model."
                )
            if rows_of(model.config) > student_rows:
                model.resize_token_embeddings(student_rows)
            expose_backbone(model)
            return model.requires_grad_(False)

        if args.stream_teacher:
            return in_files(read, args)
        goes_straight = self.described.bits or (args.device.type == "cuda" and not (args.deepspeed_plugin or args.fsdp))
        model = read(device_map={"": args.device}) if goes_straight else read()
        leave_files(model)
        return model


def find_teachers(args: Any, given: Any = None) -> dict[str | None, Any]:
    """`given`, or those of `args`, by `teacher_id`, which is None for a single one. A name becomes a `NamedTeacher`."""
    given = getattr(args, "teacher_model_name_or_path", None) if given is None else given
    if given is None:
        return {}
    options = args.teacher_model_init_kwargs or {}
    given, options = (given, options) if isinstance(given, Mapping) else ({None: given}, {None: options})
    if unknown := [key for key in options if options[key] and not isinstance(given.get(key), str)]:
        whose = "" if unknown[0] is None else f" for {unknown[0]!r}"
        raise InputError(f"teacher_model_init_kwargs has settings{whose}, and no such teacher is given by name.")
    shared = {"revision": args.teacher_model_revision, "trust_remote_code": args.trust_remote_code}
    return {
        key: NamedTeacher(each, shared | options.get(key, {}), args.teacher_load_in_4bit)
        if isinstance(each, str)
        else each
        for key, each in given.items()
    }


def can_stream(args: Any, teachers: Collection[Any]) -> bool:
    are_files = all(isinstance(teacher, NamedTeacher) and not teacher.described.bits for teacher in teachers)
    if args.stream_teacher and not (are_files and can_stay_in_files(args)):
        raise InputError(
            "--stream_teacher needs a teacher that is given by name and is not quantized, and no FSDP or ZeRO. Drop it."
        )
    return are_files and can_stay_in_files(args)


def should_stream(args: Any, teachers: Collection[Any]) -> bool:
    """For teachers that no plan has placed."""
    if not can_stream(args, teachers) or args.stream_teacher is not None:
        return bool(args.stream_teacher)
    size, machine = 0, describe_machine(args)
    for teacher in (each.described for each in teachers):
        dtype = teacher.dtype_under(autocast_dtype(args))
        twin = on_meta(teacher.config, dtype=dtype, trust_remote_code=teacher.trust_remote_code)
        size += sum(weight.nbytes for weight in twin.parameters())
    return size > _MOST_SHARE * (machine.gpu_bytes or machine.host_bytes / machine.devices_per_host)


def rows_of(config: Any) -> int:
    return config.get_text_config().vocab_size


def require_same_tokens(teacher: Any, tokenizer: PreTrainedTokenizerBase) -> bool:
    """False if the teacher has no tokenizer. TRL compares only the sizes, which unrelated models can share."""
    is_named, name, theirs = isinstance(teacher, NamedTeacher), teacher.name_or_path, None
    if base := teacher.base if is_named else loaded_base(name, None):
        trusted = is_named and teacher.options["trust_remote_code"]
        with suppress(OSError, ValueError, TypeError):
            theirs = AutoTokenizer.from_pretrained(base.name, revision=base.commit, trust_remote_code=trusted)
    # Given a folder with no tokenizer files, transformers builds an empty tokenizer.
    if theirs is None or len(theirs) <= len(theirs.added_tokens_decoder) + 1:
        return False
    tokens = [{number: token for token, number in each.get_vocab().items()} for each in (theirs, tokenizer)]
    if differing := {number for number, _ in tokens[0].items() ^ tokens[1].items()}:
        first = min(differing)
        told = [repr(each[first]) if first in each else "unknown" for each in tokens]
        raise InputError(
            f"The teacher {name} has another vocabulary than the student {tokenizer.name_or_path}: they differ in "
            f"{len(differing):,} tokens. Token {first} is {told[0]} to the teacher and {told[1]} to the student. "
            f"{_SAME_FAMILY}, and add no tokens; or train on the teacher's answers with `chunk-trl sft`."
        )
    return True


def require_same_rows(teacher: Any, student: Any, *, may_cut: bool) -> None:
    """`student` is a config."""
    theirs, rows = rows_of(teacher.config), rows_of(student)
    if theirs < rows or (theirs > rows and not may_cut):
        raise InputError(
            f"The teacher {teacher.name_or_path} has a vocabulary of {theirs:,} tokens, and the student "
            f"{student.name_or_path} one of {rows:,}. {_SAME_FAMILY}. If only the padding differs, cut the larger with "
            "`resize_token_embeddings`."
        )


def digest_teachers(teachers: Iterable[PreTrainedModel]) -> str:
    """Of the start of each weight, so that it is quick, and the same wherever the weights are held."""
    weights = (local_part(weight) for teacher in teachers for weight in teacher.parameters())
    return digest_value([weight.reshape(-1)[:_DIGESTED_VALUES].cpu().float() for weight in weights])
