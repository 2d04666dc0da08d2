"""What `--model_name_or_path` names: a whole model, or an adapter and the model under it."""

from functools import cached_property
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from chunk_trl.launch.flags import Flags
from chunk_trl.model_folder.files import ADAPTER_CONFIG, read_json
from chunk_trl.model_folder.source import loading, locate, pretrained_name

MODEL_FLAG = "--model_name_or_path"


class Source:
    """`named` is the folder that the flag names, and `adapter` its adapter_config.json if it has one.

    `name` and `options` load the whole model, which for an adapter is its base. `what` names that in an error.
    """

    def __init__(self, flags: Flags) -> None:
        self.revision = flags.model.model_revision
        self.named = locate(str(flags.model.model_name_or_path), self.revision, MODEL_FLAG)
        config = self.named.folder / ADAPTER_CONFIG
        self.adapter = read_json(config) if config.is_file() else None
        self.what = f"the base model of {self.named.name}," if self.adapter else MODEL_FLAG
        self.options = hub_options(flags) | ({"revision": self.adapter.get("revision")} if self.adapter else {})

    @cached_property
    def name(self) -> str:
        return pretrained_name(self.adapter["base_model_name_or_path"], self.what) if self.adapter else self.named.name

    def config(self, **changes: Any) -> PreTrainedConfig:
        with loading(self.name, self.what):
            return AutoConfig.from_pretrained(self.name, **self.options | changes)


def hub_options(flags: Flags) -> dict[str, Any]:
    trusted = getattr(flags.training, "trust_remote_code", False)
    return {"revision": flags.model.model_revision, "trust_remote_code": trusted}
