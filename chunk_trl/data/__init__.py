"""From the files people have to the tokens a trainer sees.

sources → records → layouts → samples → encoding → store, with an inspection of what happened on the way.
"""

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.corpus import prepare_pretrain, pretrain_settings
from chunk_trl.data.inspection import Inspection
from chunk_trl.data.judged import kto_settings, prepare_kto
from chunk_trl.data.prepare import PreparedData, dpo_settings, prepare_dpo, prepare_sft, sft_settings

__all__ = [
    "DataArguments",
    "Inspection",
    "PreparedData",
    "dpo_settings",
    "kto_settings",
    "prepare_dpo",
    "prepare_kto",
    "prepare_pretrain",
    "prepare_sft",
    "pretrain_settings",
    "sft_settings",
]
