"""`WeightStreaming`: puts a trainer's weights where `chunk_weights` says, before they would all go to the device."""

import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from chunk_trl.chunking.offload.settings import OffloadSettings
from chunk_trl.chunking.streaming.stream import Stream, stream_of, stream_weights
from chunk_trl.chunking.streaming.units import CPU, DEVICE, DISK
from chunk_trl.errors import InputError
from chunk_trl.model_folder.working_copies import CopiesToDisk, leave_files, loading_to_disk
from chunk_trl.models.adapted import active_config, unwrapped
from chunk_trl.models.own_class import on_meta, read_config
from chunk_trl.planner import needs
from chunk_trl.trainers.arguments import AUTO, ChunkArguments
from chunk_trl.trainers.checkpoints.best import BestModel
from chunk_trl.trainers.workload import asked_engine, describe_machine

WAIT_LIMIT = 0.1  # of the steps' time
_JUDGED_STEPS = 8
_ENGINES = {"ddp": "DDP", "fsdp2": "FSDP"}


class WeightStreaming(BestModel):
    """`chunk_weights` is where the weights wait, and `weight_wait_share` how much of the steps' time went to that."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        config: Any = next((given for given in (*args, *kwargs.values()) if isinstance(given, ChunkArguments)), None)
        model = kwargs.get("model", args and args[0])
        self._place = config.chunk_weights if config else DEVICE
        if self._place == AUTO:
            self._place = _auto_place(config, model, kwargs)
        elif self._place != DEVICE:
            require_streamable(config, _engine(config), _unsuited(config, model, kwargs))
        if config:
            self._leave_files(model, config.device)  # now, since DPO's constructor already runs the model
        with ExitStack() as self._loading:
            if self._place != DEVICE and isinstance(model, str):
                config.model_init_kwargs = {**(config.model_init_kwargs or {}), "device_map": None}
                self._loading.enter_context(building_for(self._place, config))
            super().__init__(*args, **kwargs)
        self._watch = _WaitWatch(stream) if (stream := self._streamed(self.model)) else None
        if self._watch:
            self.model.to(self.args.device)  # the stock trainer leaves some models where they are
            self.add_callback(self._watch)
        for held in (self.model if self._place != CPU else None, getattr(self, "ref_model", None)):
            if isinstance(held, nn.Module):
                leave_files(held)

    @property
    def chunk_weights(self) -> str:
        return stream.place if (stream := stream_of(self.model)) else DEVICE

    @property
    def weight_wait_share(self) -> float | None:
        return self._watch.share if self._watch else None

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with CopiesToDisk(Path(self.args.output_dir)) if stream_of(self.model) else nullcontext():
            super().save_model(*args, **kwargs)

    def _before_placing(self, model: Any) -> None:
        self._loading.close()
        self._leave_files(model, self.args.device)
        self._streamed(model)

    def _leave_files(self, model: Any, device: torch.device) -> None:
        """Unless the weights are about to be copied anyway, to a GPU or to working copies."""
        if isinstance(model, nn.Module) and (self._place == CPU or (self._place == DEVICE and device.type == "cpu")):
            leave_files(model)

    def _streamed(self, model: Any) -> Stream | None:
        if self._place != DEVICE and stream_of(model) is None:
            args = self.args
            require_streamable(args, _engine(args), _unsuited(args, model, {}))
            settings = OffloadSettings.read(args.enable_chunk_prefetch)
            stream_weights(model, self._place, args.device, Path(args.output_dir), settings, args.kept_weight_bytes)
        return stream_of(model)

    def _settings_to_keep(self) -> dict[str, Any]:
        settings = BestModel._settings_to_keep(self)
        if self.chunk_weights == DEVICE:
            return settings
        return settings | {
            "chunk_weights": self.chunk_weights,
            "kept_weight_bytes": self.args.kept_weight_bytes,
            "offloads_activations": bool((self.args.activation_checkpointing_kwargs or {}).get("offload")),
        }


@contextmanager
def building_for(place: str, args: Any) -> Iterator[Any]:
    """Load or build a model on the CPU inside this. It gives a function to call with the model."""
    if place != DISK:
        yield lambda model: None
        return
    with loading_to_disk(Path(args.output_dir)) as limit:
        yield limit.attach


def obstacle(args: Any, engine: str) -> str | None:
    """Why no model can stream with these arguments."""
    if engine != "single":
        return f"under {_ENGINES.get(engine, 'DeepSpeed')}. Run one process"
    if args.device.type not in ("cpu", "cuda"):
        return f"on {args.device.type}. Use CUDA or a CPU"
    if sys.platform == "win32":
        return "on Windows. Use WSL"
    return "with torch_compile. Turn it off" if args.torch_compile else None


def require_streamable(args: Any, engine: str, unsuited: str | None = None) -> None:
    if problem := obstacle(args, engine) or unsuited:
        raise InputError(f"chunk_weights={args.chunk_weights} does not work {problem}, or set chunk_weights=device.")


def unsuited_method(*, quantized: bool, chunked: bool, adapter: bool) -> str | None:
    if quantized:
        return "on a quantized model. Load it in bfloat16"
    return None if chunked or adapter else "with chunk_tuning=false. Turn that on, or train an adapter"


def _engine(args: Any) -> str:
    return asked_engine(args, args.world_size)


def _unsuited(args: Any, model: Any, given: dict[str, Any]) -> str | None:
    options = given | (getattr(args, "model_init_kwargs", None) or {})
    if given.get("model_init"):
        return "with model_init. Pass the model itself"
    if isinstance(model, str):
        quantized, spread, adapter = options.get("quantization_config"), options.get("device_map"), False
    else:
        quantized, spread = getattr(unwrapped(model), "hf_quantizer", None), getattr(model, "hf_device_map", None)
        adapter = active_config(model) is not None
    if spread:
        return "with a device_map. Load the model without one"
    adapter = adapter or given.get("peft_config") is not None
    return unsuited_method(quantized=quantized is not None, chunked=args.chunk_tuning, adapter=adapter)


def _auto_place(args: Any, model: Any, given: dict[str, Any]) -> str:
    """For a model that no plan has placed: it streams only if its weights alone are more than the device has."""
    if not isinstance(model, str | nn.Module) or obstacle(args, _engine(args)) or _unsuited(args, model, given):
        return DEVICE
    size, machine = _bytes_to_place(args, model), describe_machine(args)
    if machine.gpu_bytes is None:
        return DEVICE if size + needs.CPU_PROCESS_BYTES < machine.host_bytes else DISK
    if not size or size + needs.GPU_RESERVE / 2 < machine.gpu_bytes:
        return DEVICE
    return CPU if size + 2 * needs.GPU_PROCESS_BYTES < machine.host_bytes else DISK


def _bytes_to_place(args: Any, model: str | nn.Module) -> int:
    if not isinstance(model, str):
        return sum(weight.nbytes for weight in model.parameters() if weight.is_cpu)
    options = {"trust_remote_code": getattr(args, "trust_remote_code", False)}
    options |= getattr(args, "model_init_kwargs", None) or {}
    with suppress(OSError, ValueError, AttributeError, TypeError):  # TRL says what is wrong with it
        config, dtype = read_config(model, **options), options.get("dtype", "float32")  # TRL's default
        dtype = (config.dtype or torch.float32) if dtype in ("auto", None) else dtype
        if getattr(config, "quantization_config", None) is None:
            twin = on_meta(config, dtype=dtype, trust_remote_code=options["trust_remote_code"])
            return sum(weight.nbytes for weight in twin.parameters())
    return 0


class _WaitWatch(TrainerCallback):
    """Says early in a run if its steps wait for their weights."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._steps = stream, 0
        self._seconds = self._waited = 0.0

    @property
    def share(self) -> float | None:
        return self._waited / self._seconds if self._seconds else None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = self._stream.waits.seconds, time.perf_counter()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._waited += self._stream.waits.seconds - self._began[0]
        self._seconds += time.perf_counter() - self._began[1]
        self._steps += 1
        if self._steps == min(_JUDGED_STEPS, state.max_steps) and (share := self.share or 0) > WAIT_LIMIT:
            fewer = " and lower gradient_accumulation_steps by as much" * (args.gradient_accumulation_steps > 1)
            warnings.warn(
                f"{share:.0%} of a step goes to waiting for weights from chunk_weights={self._stream.place}. They "
                f"travel once for each batch, so raise per_device_train_batch_size{fewer}, or pack the rows.",
                stacklevel=2,
            )
