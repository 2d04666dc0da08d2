"""The model that a run started from: its folder, on this machine or in the Hub's cache."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RepositoryNotFoundError
from transformers import AutoConfig
from transformers.utils import cached_file

from chunk_trl.errors import InputError
from chunk_trl.model_folder import files, shards


def is_hub_id(name: object) -> bool:
    """Whether `name` can be shown in public as a repo id, rather than being a path on this machine."""
    pattern = r"(\w[\w.-]*/)?\w[\w.-]*"
    return isinstance(name, str) and re.fullmatch(pattern, name, re.ASCII) is not None and not Path(name).exists()


def cached_commit(name: str, revision: str | None) -> str | None:
    """The commit that a model just loaded from the Hub came from."""
    config = try_to_load_from_cache(name, files.CONFIG, revision=revision)
    return Path(config).parent.name if isinstance(config, str) else None


@dataclass
class Base:
    name: str
    folder: Path
    commit: str | None
    """None for a local folder."""
    unreachable: bool = False

    def __post_init__(self) -> None:
        self._first_seen = self._stamps()

    def was_replaced(self) -> bool:
        """Whether its config or its weights have been written to or removed since this object was made."""
        now = self._stamps()
        return any(now.get(name) != stamp for name, stamp in self._first_seen.items())

    def _stamps(self) -> dict[str, tuple[int, int]]:
        paths = (self.folder / files.CONFIG, *self.folder.glob("model*.safetensors*"))
        return {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()}

    def __str__(self) -> str:
        return f"{self.name} at revision {self.commit[:12]}" if self.commit else self.name

    def file(self, name: str) -> Path | None:
        """None if the base has no such file, or if it is not cached and the Hub does not give it."""
        if (self.folder / name).is_file():
            return self.folder / name
        if self.commit is None or self.unreachable or try_to_load_from_cache(self.name, name, revision=self.commit):
            return None  # The cache also remembers which files a commit lacks.
        try:
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except (LocalEntryNotFoundError, RepositoryNotFoundError):
            # Most files asked for are optional, and each would wait through the client's retries.
            self.unreachable = True
        except HfHubHTTPError:
            pass
        return None

    def config(self) -> Any:
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"The base {self} is not a model that plain transformers loads: {str(error).splitlines()[0]}"
            ) from error

    def checkpoint(self) -> dict[str, shards.Stored]:
        """Download the weights if need be. Empty for a base that has only pickles."""
        if self.file(files.WEIGHTS) is None and (index := self.file(files.INDEX)):
            for name in shards.shard_names(index):
                if self.file(name) is None:
                    fault = "cannot be downloaded" if self.commit else "is missing"
                    raise InputError(f"The shard {name} of the base {self} {fault}; fetch the base again.")
        return shards.read_checkpoint(self.folder)


def find_base(name: str, revision: str | None) -> Base:
    folder = Path(name).expanduser()
    if (folder / files.CONFIG).is_file():
        return Base(name, folder, None)
    advice = "name the folder or Hub id of the model that the adapter was trained on with `chunk-trl merge --base`"
    if not is_hub_id(name):
        raise InputError(f"The base {name} is not a folder with a {files.CONFIG}; {advice}.")
    try:
        config = cached_file(name, files.CONFIG, revision=revision)
    except (OSError, ValueError) as error:
        at = f" at revision {revision}" if revision else ""
        reason = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"The base {name}{at} cannot be had ({reason}); {advice}.") from error
    if config is None:
        raise InputError(f"The base {name} has no {files.CONFIG}; {advice}.")
    return Base(name, Path(config).parent, Path(config).parent.name)


def loaded_base(name: str, revision: str | None) -> Base | None:
    """Where a model with this `name_or_path` was just loaded from, without asking the Hub. None if from nowhere."""
    if name and (Path(name) / files.CONFIG).is_file():
        return Base(name, Path(name).resolve(), None)
    config = try_to_load_from_cache(name, files.CONFIG, revision=revision) if is_hub_id(name) else None
    return Base(name, Path(config).parent, Path(config).parent.name) if isinstance(config, str) else None
