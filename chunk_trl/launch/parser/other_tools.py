"""What to write here for the usual keys of LLaMA-Factory and Axolotl. docs/migrating.md has the main ones."""

import re
from collections.abc import Container

# The same value under another name.
RENAMED = {
    # LLaMA-Factory
    "cutoff_len": "max_length",
    "val_size": "test_split_size",
    "preprocessing_num_workers": "dataset_num_proc",
    "pref_beta": "beta",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
    "double_quantization": "use_bnb_nested_quant",
    "quantization_type": "bnb_4bit_quant_type",
    "hf_hub_token": "hub_token",
    "enable_liger_kernel": "use_liger_kernel",
    "neat_packing": "packing",
    "badam_switch_interval": "chunk_update_interval",
    # Axolotl
    "kto_desirable_weight": "desirable_weight",
    "kto_undesirable_weight": "undesirable_weight",
    "base_model": "model_name_or_path",
    "revision_of_model": "model_revision",
    "sequence_len": "max_length",
    "micro_batch_size": "per_device_train_batch_size",
    "eval_batch_size": "per_device_eval_batch_size",
    "num_epochs": "num_train_epochs",
    "optimizer": "optim",
    "lr_scheduler": "lr_scheduler_type",
    "val_set_size": "test_split_size",
    "sample_packing": "packing",
    "eval_sample_packing": "eval_packing",
    "dataset_processes": "dataset_num_proc",
    "peft_use_dora": "use_dora",
    "peft_use_rslora": "use_rslora",
    "rl_beta": "beta",
    "dpo_beta": "beta",
    "wandb_name": "run_name",
    "dpo_label_smoothing": "label_smoothing",
}

_OFF = ("", "false", "no", "off", "null", "~", "none")
_REMOVE = "Remove it"
_NO_EQUIVALENT = "Remove it: there is no equivalent here"
_NEW_TOKENS = "Write `add_tokens` or `add_special_tokens`, which also resize the embedding"
_LORA = "Write `peft_type: lora`"
_FLASH = "Write `attn_implementation: flash_attention_2`"
_SDPA = "Remove it: `attn_implementation` is sdpa by default"
_ALL_LINEAR = "Write `lora_target_modules: all-linear`"
_ADAPTER = "Give the adapter's folder as `model_name_or_path`, without `peft_type`, to train it further"
_EVERY_TOKEN = {"true": "Write `completion_only_loss: false`", "*": "Remove it: only the answers are learned"}
_TEMPLATE = "Remove it: the tokenizer's own chat template is used. `chat_template_path` names another"
_COMMAND = {
    **dict.fromkeys(("sft", "dpo", "kto", "grpo"), "Remove it: the command is the stage, `chunk-trl {value}`"),
    "pt": "Remove it: the command is the stage, `chunk-trl pretrain`",
    "*": "There is no recipe for {value}. `chunk-trl --help` lists those that there are",
}
_WANDB = "Write `report_to: wandb`, and put {KEY} under `env`"

# Advice for any value, or by value, with "*" for the rest.
ADVICE: dict[str, str | dict[str, str]] = {
    # LLaMA-Factory
    "stage": _COMMAND,
    "finetuning_type": {
        "full": "Remove it: every weight trains by default",
        "freeze": "Name the layers that do not train in `freeze_layers`, such as [embeddings, 0-27]",
        "*": "Write `peft_type: {value}`",
    },
    "freeze_trainable_layers": "Name the layers that do not train in `freeze_layers`, such as [embeddings, 0-27]",
    **dict.fromkeys(
        ("freeze_vision_tower", "freeze_multi_modal_projector", "image_max_pixels", "video_max_pixels"),
        "Remove it: only text is trained on, and a multimodal model's towers stay as they are",
    ),
    "lora_target": {"all": _ALL_LINEAR, "*": "Write `lora_target_modules: [{value}]`"},
    "additional_target": "Write `lora_modules_to_save: [{value}]`",
    "adapter_name_or_path": _ADAPTER,
    "quantization_bit": {
        **dict.fromkeys(("4", "8"), "Write `load_in_{value}bit: true`"),
        "*": "Only `load_in_4bit` and `load_in_8bit` exist here",
    },
    "quantization_method": "Remove it: `load_in_4bit` and `load_in_8bit` use bitsandbytes",
    "dataset": "Give the data's file, folder or Hub id as `dataset_name`, or several under `datasets`, and remove "
    "dataset_dir: dataset_info.json is not read",
    "eval_dataset": "Give the held-out file, folder or Hub id as `eval_dataset_name`",
    "interleave_probs": "Give each entry of `datasets` a fraction",
    "mix_strategy": "Remove it: the entries of `datasets` are mixed by their fractions",
    "template": _TEMPLATE,
    "max_samples": "Write `dataset_train_split: train[:{value}]`",
    "train_on_prompt": _EVERY_TOKEN,
    "mask_history": 'Give each answer that is not to be learned "weight": 0 in the data',
    "enable_thinking": "Write `chat_template_kwargs: {enable_thinking: {value}}`",
    "flash_attn": {"fa2": _FLASH, "disabled": "Write `attn_implementation: eager`", "*": _SDPA},
    "pure_bf16": "Remove it: `dtype` is bfloat16 on a GPU that has it, and updates are made in fp32",
    "disable_gradient_checkpointing": "Write `activation_checkpointing: false`",
    "pref_loss": {
        **dict.fromkeys(("orpo", "simpo"), "There is no {value} here; `loss_type` takes TRL's DPO losses"),
        "*": "Write `loss_type: {value}`",
    },
    "pref_ftx": "Write `loss_type: [sigmoid, sft]` and `loss_weights: [1, {value}]`",
    "ref_model": "Remove it: the reference is the model that the run starts from",
    **dict.fromkeys(
        ("use_badam", "badam_mode", "badam_switch_mode", "badam_verbose", "use_galore", "lisa_n_layers"),
        "Remove it: chunk updates take its place, and `chunk_num` sets how much trains at once",
    ),
    **dict.fromkeys(("export_dir", "export_size", "export_device"), "Remove it, and run `chunk-trl merge` afterwards"),
    "default_system": 'Give each row a "system" column',
    "tool_format": "Remove it: the chat template says how tools are written",
    "pissa_init": "Write `peft_kwargs: {init_lora_weights: pissa}`",
    "create_new_adapter": "Remove it: run `chunk-trl merge` on the old adapter, and start from the result",
    "use_swanlab": "Write `report_to: swanlab`",
    "rope_scaling": "Give the model's rope_parameters under `model_init_kwargs`",
    **dict.fromkeys(("resize_vocab", "new_special_tokens"), _NEW_TOKENS),
    **dict.fromkeys(
        ("use_unsloth", "use_unsloth_gc", "shift_attn", "loraplus_lr_ratio", "upcast_layernorm"), _NO_EQUIVALENT
    ),
    "plot_loss": "Remove it: training_loss.png is always drawn",
    **dict.fromkeys(
        ("overwrite_cache", "tokenized_path", "dataset_prepared_path"), "Remove it: the data is prepared by each run"
    ),
    # Axolotl
    "adapter": {"qlora": f"{_LORA} and `load_in_4bit: true`", "*": "Write `peft_type: {value}`"},
    "rl": _COMMAND,
    "lora_model_dir": _ADAPTER,
    "lora_target_linear": _ALL_LINEAR,
    "train_on_inputs": _EVERY_TOKEN,
    "chat_template": _TEMPLATE,
    "chat_template_jinja": "Save the template as a .jinja file, and name that in `chat_template_path`",
    "special_tokens": "Give `eos_token` and `pad_token` as keys of their own; each must be in the vocabulary",
    "tokens": _NEW_TOKENS,
    "eot_tokens": "Remove it: the token that ends a turn is read from the chat template",
    **dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "save_first_step"), _NO_EQUIVALENT),
    **dict.fromkeys(
        ("cut_cross_entropy", "liger_fused_linear_cross_entropy"), "Remove it: the loss never holds all the logits"
    ),
    **dict.fromkeys(
        ("liger_rope", "liger_rms_norm", "liger_glu_activation", "liger_layer_norm"),
        "Remove it: `use_liger_kernel` turns on Liger's kernels together",
    ),
    "test_datasets": "Give the held-out file, folder or Hub id as `eval_dataset_name`",
    "pretraining_dataset": "Give it as `dataset_name`, to `chunk-trl pretrain`",
    "unfrozen_parameters": "Name the layers that do not train in `freeze_layers`",
    "flash_attention": _FLASH,
    **dict.fromkeys(("sdp_attention", "xformers_attention"), _SDPA),
    "group_by_length": "Write `train_sampling_strategy: group_by_length`",
    "pad_to_sequence_len": "Remove it: a batch is padded to its longest row, or to `pad_to_multiple_of`",
    "evals_per_epoch": "Write `eval_strategy: epoch`, or give `eval_steps` in steps or as a share of the run",
    "saves_per_epoch": "Write `save_strategy: epoch`, or give `save_steps` in steps or as a share of the run",
    "auto_resume_from_checkpoints": "Write `resume_from_checkpoint: auto`",
    **dict.fromkeys(("wandb_project", "wandb_entity", "wandb_watch", "wandb_log_model", "wandb_mode"), _WANDB),
    **dict.fromkeys(
        ("model_type", "tokenizer_type", "processor_type", "is_llama_derived_model", "is_mistral_derived_model"),
        "Remove it: the model's config names the class",
    ),
    **dict.fromkeys(("loss_watchdog_threshold", "loss_watchdog_patience"), "Remove it: the loss is always watched"),
    **dict.fromkeys(
        ("strict", "save_safetensors", "lora_fan_in_fan_out", "eval_table_size", "eval_max_new_tokens", "plugins"),
        _REMOVE,
    ),
}
# Keys that we share, with a value that only the other tool takes.
VALUES = {("bf16", "auto"): "Remove it: bf16 is on wherever the GPU has it"}
# Keys of an entry under `datasets`.
DATASET_ADVICE = {
    **dict.fromkeys(("type", "ds_type"), "Remove it: the layout and the format are detected"),
    **dict.fromkeys(("chat_template", "conversation"), _TEMPLATE),
    **dict.fromkeys(("message_field_role", "message_field_content"), "Remove it: the usual keys are detected"),
    "shards": "Remove it, and take a part with a split such as train[:25%]",
    "roles": "Map the roles with `role_map`",
    "roles_to_train": "Remove it: the assistant's turns are learned",
    "train_on_eos": "Remove it: the token that ends an answer is learned",
    **dict.fromkeys(
        ("field_messages", "field_prompt", "field_chosen", "field_rejected", "field", "message_property_mappings"),
        "Remove it; if the layout is not detected, name the columns in `column_map`",
    ),
}


def equivalent(key: str, value: str | None, known: Container[str], flags: bool = False) -> str:
    """' What to do.' for another tool's key, or nothing. `value` is its text, or None if that is not one word or line.

    Nothing is advised that needs a setting which is not among `known`. With `flags`, it is said for a command line.
    """
    advice = ADVICE.get(key) or (f"Write `{RENAMED[key]}: {{value}}`" if key in RENAMED else "")
    said = str(value).lower() if value is not None else "..."
    if advice and said in _OFF and (said != "false" or key not in (*RENAMED, "enable_thinking")):
        advice = _REMOVE
    if isinstance(advice, dict):
        advice = advice.get(said, advice["*"])
    if missing := [name for name in re.findall(r"`(\w+): ", advice) if name not in known]:
        return f" It would be {missing[0]}, which this command does not take."
    if flags:
        advice = re.sub(r"`(\w+): ", r"`--\1 ", advice).replace("[{value}]", "{value}")
    return f" {advice}.".replace("{value}", value or "...").replace("{KEY}", key.upper()) if advice else ""
