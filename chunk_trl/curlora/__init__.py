"""CURLoRA (Fawi, 2024) as a PEFT method. Importing this package registers it."""

from chunk_trl.curlora.config import CURLoRAConfig, register
from chunk_trl.curlora.tuner import CURLoRAModel

register(CURLoRAConfig, CURLoRAModel)

__all__ = ["CURLoRAConfig"]
