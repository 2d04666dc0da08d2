"""`Trainer` turns the key-value cache off in the model's config. Saved like that, the model generates at a crawl."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from chunk_trl.models.adapted import unwrapped


@contextmanager
def cache_restored(model: Any) -> Iterator[None]:
    """Save inside this. `use_cache` then has its class's default, and is absent if the class has no such setting."""
    config = getattr(unwrapped(model), "config", None)
    if getattr(config, "__dict__", {}).get("use_cache") is not False:
        yield
        return
    if hasattr(type(config), "use_cache"):
        config.use_cache = type(config).use_cache
    else:
        del config.use_cache
    try:
        yield
    finally:
        config.use_cache = False
