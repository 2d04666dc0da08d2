"""DPO with one copy of the model. A stored `training_args.bin` may name the config as a member of this package."""

from chunk_trl.trainers.dpo.trainer import ChunkDPOConfig, ChunkDPOTrainer

__all__ = ["ChunkDPOConfig", "ChunkDPOTrainer"]
