"""Runs a function in two real processes that talk over loopback, under one engine."""

import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path

import torch

PRESETS = Path(__file__).parents[2] / "recipes" / "configs" / "deepspeed"
ENGINES = ("ddp", "zero1", "zero2", "zero3", "fsdp2")


def engine_settings(engine):
    if str(engine).startswith("zero"):
        return {"deepspeed": str(PRESETS / f"{engine}.json")}
    return {"fsdp": True} if engine == "fsdp2" else {}


def warm_context():
    """Its processes fork from a server that has done the imports, which take longer than a tiny model's training."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["chunk_trl.launch.run", "chunk_trl.trainers.sft", "deepspeed", "bitsandbytes"])
    return context


def in_two_processes(work, engine, *arguments):
    """What `work(engine, *arguments)` returned in each."""
    method = warm_context().get_start_method()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_enter, (port, folder, work, engine, arguments), 2, start_method=method)
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in (0, 1)]


def _enter(rank, port, folder, work, engine, arguments):
    place = dict(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=2, LOCAL_WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=port
    )
    os.environ |= {name: str(value) for name, value in place.items()}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)
    if engine == "fsdp2":
        _allow_fsdp_on_a_cpu()
    elif engine != "ddp":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an optional speed-up, 90 s to compile
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # slowly, on any CPU
    torch.save(work(engine, *arguments), Path(folder, str(rank)))


def _allow_fsdp_on_a_cpu():
    """accelerate turns FSDP on only where it finds GPUs."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    stock = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.fsdp_plugin = fsdp_plugin
            if self._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self._mixed_precision)
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = init
