"""A trainer in several processes: DDP, DeepSpeed and FSDP2."""
