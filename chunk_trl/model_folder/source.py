"""The one way from a model's name, a folder or a Hub id, to its files, with plain words when they are not there."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from chunk_trl.errors import InputError
from chunk_trl.model_folder import files, shards

_CONFIGS = (files.CONFIG, files.ADAPTER_CONFIG)


def is_hub_id(name: object) -> bool:
    """Whether `name` can be shown in public as a repo id, rather than being a path on this machine."""
    pattern = r"(\w[\w.-]*/)?\w[\w.-]*"
    return isinstance(name, str) and re.fullmatch(pattern, name, re.ASCII) is not None and not Path(name).exists()


@dataclass
class Base:
    """A model's folder, on this machine or in the Hub's cache, whose files are downloaded as they are asked for."""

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

    def config(self) -> PreTrainedConfig:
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


def pretrained_name(name: str, what: str) -> str:
    """`name` as `from_pretrained` wants it. What can only be a path is never looked up on the Hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path)
    if path.exists():
        raise InputError(f"{what} {name} is a file. Give the folder that holds the model and its {files.CONFIG}.")
    if not is_hub_id(name):
        raise InputError(f"{what} {name}: there is no such folder, and that is not a Hub id (owner/name).")
    return name


def locate(name: str, revision: str | None, what: str) -> Base:
    """The folder of a model or an adapter. Of one on the Hub, only the config is fetched. Errors begin with `what`."""
    name = pretrained_name(name, what)
    if not is_hub_id(name):
        return Base(name, Path(name), None)
    with loading(f"{name} at revision {revision}" if revision else name, what):
        try:
            config = cached_file(name, files.CONFIG, revision=revision)
        except OSError:
            config = None
            with suppress(OSError):
                config = cached_file(name, files.ADAPTER_CONFIG, revision=revision)
            if config is None:
                raise
        folder = Path(config or cached_file(name, files.ADAPTER_CONFIG, revision=revision)).parent
    return Base(name, folder, folder.name)


def loaded_base(name: str, revision: str | None) -> Base | None:
    """As `locate`, for what is on this machine already, such as a loaded model's `name_or_path`. None if it is not."""
    if name and any(Path(name, config).is_file() for config in _CONFIGS):
        return Base(name, Path(name).resolve(), None)
    for config in _CONFIGS if is_hub_id(name) else ():
        with suppress(ValueError, OSError):  # no name that the Hub would take
            if isinstance(cached := try_to_load_from_cache(name, config, revision=revision), str):
                return Base(name, Path(cached).parent, Path(cached).parent.name)
    return None


def find_base(name: str, revision: str | None) -> Base:
    """The whole model that an adapter was trained on."""
    advice = "Name the folder or Hub id of the model that the adapter was trained on with `chunk-trl merge --base`."
    try:
        base = locate(name, revision, "The base")
    except InputError as error:
        raise InputError(f"{error} {advice}") from error
    if not (base.folder / files.CONFIG).is_file():
        raise InputError(f"The base {name} has no {files.CONFIG}. {advice}")
    return base


@contextmanager
def loading(name: str, what: str, *also: type[Exception]) -> Iterator[None]:
    """Turn the many ways in which `from_pretrained` fails, and `also` these errors, into one paragraph."""
    failures: tuple[type[Exception], ...] = (
        OSError,
        ValueError,
        TypeError,
        KeyError,
        ImportError,
        SafetensorError,
        *also,
    )
    try:
        yield
    except InputError:
        raise
    except failures as error:
        raise InputError(f"{what} {name} cannot be loaded: {_reason(name, error)}") from error


def _reason(name: str, error: BaseException) -> str:
    cause = error.__cause__ or error
    text = " ".join(str(error).split())
    if isinstance(cause, GatedRepoError):
        return "it is gated. Accept its terms on the Hub, then log in with `hf auth login`."
    if isinstance(cause, RepositoryNotFoundError):
        return "it is neither a folder nor a model on the Hub. Check the name; for a private model, `hf auth login`."
    if isinstance(cause, RevisionNotFoundError):
        return "it has no such revision. Name one of its branches, tags or commits."
    if isinstance(error, SafetensorError):
        return f"a weights file is damaged ({text}). Copy or download it again."
    if "trust_remote_code" in text:
        return "it comes with its own Python code, which only a recipe runs, and only with --trust_remote_code."
    if Path(name).is_dir() and not any(Path(name, config).is_file() for config in _CONFIGS):
        return "the folder has no config.json. Give the folder that save_pretrained or a recipe wrote."
    return text if len(text) < 500 else text[:500] + " ..."
