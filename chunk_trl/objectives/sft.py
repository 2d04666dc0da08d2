"""Fine-tune a model on conversations, prompts with answers, or text."""

from chunk_trl.data import prepare_sft, sft_settings
from chunk_trl.objectives import Objective
from chunk_trl.trainers.sft import ChunkSFTConfig, ChunkSFTTrainer

OBJECTIVE = Objective(
    ChunkSFTConfig,
    ChunkSFTTrainer,
    prepare_sft,
    sft_settings,
    main_flags=("packing", "replay_share", "chat_template_path FILE|NAME"),
)
