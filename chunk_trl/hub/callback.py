"""The gate to the Hub, for any transformers or TRL trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from chunk_trl.errors import InputError
from chunk_trl.hub.check.check_model import MAX_NEW_TOKENS, Sampling
from chunk_trl.hub.fingerprint.record import Baseline, record_fingerprint, take_baseline
from chunk_trl.hub.fingerprint.taught_stop import taught_stop
from chunk_trl.hub.merge.merge_adapter import parse_dtype
from chunk_trl.hub.mergeable import require_mergeable
from chunk_trl.hub.push.access import check_access, validate_id
from chunk_trl.hub.push.publish import PublishResult, publish
from chunk_trl.hub.saving import mend_generation_config, require_base_survives
from chunk_trl.model_folder.source import loaded_base
from chunk_trl.models.adapted import active_config
from chunk_trl.models.carry_over import cache_restored, carry_over


class MergeAndPushCallback(TrainerCallback):
    """Test the token before training; after it, save to `output_dir`, merge, check, and push if the check passes.

    Leave the trainer's own `push_to_hub` off. `repo_id`, `private`, `revision` and `token` default to the training
    arguments' `hub_*` values; the rest are as in `publish`. Its result is kept in `result`.

    Example:
        >>> SFTTrainer(model, train_dataset=data, peft_config=config, callbacks=[MergeAndPushCallback("me/my-model")])
    """

    def __init__(
        self,
        repo_id: str | None = None,
        *,
        private: bool | None = None,
        revision: str | None = None,
        token: str | None = None,
        dtype: str | None = None,
        prompts: Sequence[str] = (),
        system: str | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
        force: bool = False,
    ) -> None:
        self._repo_id, self._private, self._revision, self._token = repo_id, private, revision, token
        self._dtype, self._force = parse_dtype(dtype), force
        self._sampling = Sampling(prompts, system, max_new_tokens)
        self._baseline: Baseline | None = None
        self.result: PublishResult | None = None

    def _destination(self, args: Any) -> dict[str, Any]:
        return {
            "repo_id": validate_id(self._repo_id or args.hub_model_id),
            "token": self._token or args.hub_token,
            "private": args.hub_private_repo if self._private is None else self._private,
        }

    def _prepare(self, args: Any, state: Any, model: Any, tokenizer: Any) -> None:
        if args.push_to_hub:
            raise InputError("With push_to_hub=True the trainer uploads unchecked at every save; set it to False.")
        if args.fsdp or getattr(args.deepspeed_plugin, "zero_stage", 0) == 3:
            raise InputError("MergeAndPushCallback cannot save sharded weights; call save_model(), then publish().")
        if tokenizer is None:
            raise InputError("MergeAndPushCallback needs the tokenizer; give it to the trainer as processing_class.")
        if self._dtype and not hasattr(model, "peft_config"):
            raise InputError("MergeAndPushCallback's dtype is for merging an adapter, and there is none; leave it out.")
        require_mergeable(model)
        require_base_survives(model, Path(args.output_dir))
        mend_generation_config(model)
        if state.is_world_process_zero and self._baseline is None:
            check_access(**self._destination(args))
            revision = (getattr(args, "model_init_kwargs", None) or {}).get("revision")
            self._baseline = take_baseline(model, tokenizer, revision=revision, untrained=state.global_step == 0)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # By on_train_begin a resumed run has loaded its checkpoint, and the base is gone.
        self._prepare(args, state, kwargs["model"], kwargs["processing_class"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._prepare(args, state, kwargs["model"], kwargs["processing_class"])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._baseline is None:
            return
        model, processor, folder = kwargs["model"], kwargs["processing_class"], Path(args.output_dir)
        with cache_restored(model):
            model.save_pretrained(folder)
        processor.save_pretrained(folder)
        if active_config(model) is None and (base := loaded_base(model.name_or_path, self._baseline.revision)):
            carry_over(model, base, folder)
        dataset = getattr(kwargs["train_dataloader"], "dataset", None)
        stops = taught_stop(dataset, processor)
        record_fingerprint(model, processor, folder, self._baseline, args=args, stop_token_ids=stops)
        self.result = publish(
            folder,
            **self._destination(args),
            revision=self._revision or args.hub_revision,
            dtype=self._dtype,
            force=self._force,
            **vars(self._sampling),
        )
