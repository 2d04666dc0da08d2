"""Makes `torch.cuda` answer for the rehearsal card, and has each Triton kernel computed by its twin in plain torch."""

from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from triton.runtime.jit import JITFunction

from rehearsal import native, operators, streams

NAME = "rehearsal card"
CAPACITY = 24 * 2**30
TWINS = {
    "_add_rounded": "chunk_trl.chunking.rounding:add_rounded",
    "_forward_kernel": "trl.kernels.chunked_logprob:_forward_tile",
    "_backward_kernel": "trl.kernels.chunked_logprob:_backward_tile",
}
"""A twin takes the first of its kernel's arguments, or all of them."""


def insert_card(capability: tuple[int, int]) -> None:
    import_module("bitsandbytes")  # now, or it looks for its CUDA library. Its plain kernels serve any device.
    native.capacity.value = CAPACITY
    operators.register(capability)
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory, torch.accelerator, torch.accelerator.memory):
        for name, value in (_device(capability) | _memory() | _streams() | _random()).items():
            if module is torch.cuda or (hasattr(module, name) and name not in ("Stream", "Event")):
                setattr(module, name, value)
    torch.version.cuda = "13.0"
    torch.backends.cuda.is_flash_attention_available = _always(True)
    torch.storage._to = _storage_to
    JITFunction.run = _run_twin


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _device(capability: tuple[int, int]) -> dict[str, Any]:
    properties = SimpleNamespace(name=NAME, major=capability[0], minor=capability[1], multi_processor_count=128)
    properties.total_memory = CAPACITY
    if capability >= (8, 0):  # The old card comes with an old torch, which reports neither.
        properties.memory_clock_rate, properties.memory_bus_width = 10_501_000, 384
    return {
        "_initialized": True,
        **dict.fromkeys(["_lazy_init", "set_device"], _always(None)),
        **dict.fromkeys(["is_available", "is_initialized"], _always(True)),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], _always(0)),
        "device_count": _always(1),
        "get_device_name": _always(NAME),
        "get_device_capability": _always(capability),
        "get_device_properties": _always(properties),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or capability >= (8, 0),
    }


def _memory() -> dict[str, Any]:
    def free_and_total(*_: Any) -> tuple[int, int]:
        return native.capacity.value - native.used.value, native.capacity.value

    def register(address: int, size: int, flags: int) -> int:
        if native.library.pin(address, size):
            return 0
        native.error_is_pending.value = True
        return 2

    return {
        **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda device=None: native.used.value),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda device=None: native.peak.value),
        **dict.fromkeys(["mem_get_info", "get_memory_info"], free_and_total),
        "reset_peak_memory_stats": lambda device=None: setattr(native.peak, "value", native.used.value),
        "get_per_process_memory_fraction": _always(1.0),
        "empty_cache": _always(None),
        "cudart": _always(SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=native.library.unpin)),
    }


def _streams() -> dict[str, Any]:
    return {
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": lambda stream: stream or nullcontext(),
        "current_stream": streams.current_stream,
        "default_stream": _always(streams.DEFAULT),
        "synchronize": streams.synchronize,
        "_sleep": streams.sleep,
        "is_current_stream_capturing": _always(False),
        "set_sync_debug_mode": lambda mode: setattr(native.waiting_is_an_error, "value", mode == "error"),
    }


def _random() -> dict[str, Any]:
    """The card draws from the CPU's generator, which is seeded, saved and restored in any case."""
    return {
        **dict.fromkeys(["manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all"], _always(None)),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
    }


def _storage_to(storage: torch.UntypedStorage, device: torch.device, non_blocking: bool = False) -> Any:
    """For `torch.load`. torch's own way needs an allocator for the card."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).to(device).untyped_storage()


def _run_twin(kernel: Any, *args: Any, grid: Any, warmup: bool, enable_fp_fusion: bool = True, **kwargs: Any) -> None:
    tensors = [value for value in args if isinstance(value, Tensor)]
    if not all(tensor.is_cuda and type(tensor) in (Tensor, nn.Parameter) for tensor in tensors):
        raise ValueError("Pointer argument cannot be accessed from Triton")
    module, _, name = TWINS[kernel.__name__].partition(":")
    twin = getattr(import_module(module), name)
    operators.card.launch(kernel.__name__, tensors, tensors[:1])
    with torch.no_grad():
        given = [operators.card.on_host(value) if isinstance(value, Tensor) else value for value in args]
        twin(*given[: twin.__code__.co_argcount], **kwargs)
