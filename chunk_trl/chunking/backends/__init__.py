"""How the slots meet the optimizer: in one process and under DDP, under ZeRO, and under FSDP2."""
