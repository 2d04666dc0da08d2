"""Gives CURLoRA a place in PEFT's registry, which admits only members of its closed `PeftType` enum."""

from typing import Any

from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftType
from peft.utils import register_peft_method


def _extend_enum(name: str) -> PeftType:
    """Add a member the way `EnumType` does when it builds the class; Python has no public call for this."""
    enum: Any = PeftType
    if name not in enum.__members__:
        member: Any = str.__new__(enum, name)
        member._name_ = member._value_ = name
        member._sort_order_ = len(enum)
        member.__objclass__ = enum
        type.__setattr__(enum, name, member)
        enum._member_names_.append(name)
        enum._member_map_[name] = enum._value2member_map_[name] = member
    return enum[name]


CURLORA = _extend_enum("CURLORA")


def register(config_cls: type, model_cls: type) -> None:
    if PEFT_TYPE_TO_CONFIG_MAPPING.get(CURLORA) is not config_cls:
        register_peft_method(name="curlora", config_cls=config_cls, model_cls=model_cls)
