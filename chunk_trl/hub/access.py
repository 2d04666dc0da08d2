"""Find out before training whether the push at its end will be allowed. Nothing is created."""

import sys
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from chunk_trl.errors import InputError
from chunk_trl.hub.contents import HUB_ERRORS, Remote, explain, find_repo, is_passing, status_of, with_retries
from chunk_trl.hub.upload import parse_old_exports, refuse_foreign_exports, refuse_public


def validate_id(repo_id: str | None) -> str:
    if not repo_id:
        raise InputError("Pushing needs a repo to push to; name it with --hub_model_id OWNER/NAME.")
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise InputError(f"{repo_id!r} is not a repo id of the form OWNER/NAME: {error}") from error
    return repo_id


def find_token(token: str | None) -> str:
    token = (token or get_token() or "").strip()
    if not token:
        raise InputError("There is no Hugging Face token to push with; run `hf auth login`, or set HF_TOKEN.")
    if not (token.isascii() and token.isprintable()):
        # The HTTP client's own error would quote the token.
        raise InputError("The Hugging Face token holds characters that no token has; copy it again.")
    return token


def _require_grant(account: dict[str, Any], repo_id: str) -> None:
    """A fine-grained token writes only to the repos, and under the owners, that it names."""
    grants = account.get("auth", {}).get("accessToken", {}).get("fineGrained")
    if grants is None:
        return
    owner = repo_id.partition("/")[0]
    scopes = [
        scope.get("entity", {}) for scope in grants.get("scoped", []) if "repo.write" in scope.get("permissions", ())
    ]
    names = [entity.get("name") for entity in scopes if entity.get("type") not in ("dataset", "space", "bucket")]
    # The Hub may leave an entity unnamed, and then it may be ours.
    if not any(name is None or name.lower() in (owner.lower(), repo_id.lower()) for name in names):
        only = f", only to {', '.join(names)}" if names else ""
        raise InputError(
            f"The fine-grained token has no permission to write to {repo_id}{only}; grant it write access to the "
            f"repos of {owner}."
        )


def _test(api: HfApi, repo_id: str, private: bool | None, revision: str | None, old_exports: str | None) -> None:
    account = api.whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError(f"The token of {account['name']} can only read; pushing to {repo_id} needs a write token.")
    owner = repo_id.rpartition("/")[0] or account["name"]
    repo_id = f"{owner}/{repo_id.rpartition('/')[2]}"
    repo = find_repo(api, repo_id, revision)
    _require_grant(account, repo.id if repo else repo_id)
    if repo is not None:
        api.auth_check(repo_id, write=True)
        remote = Remote.of(api, repo_id, repo)
        refuse_public(remote, private)
        refuse_foreign_exports(remote, old_exports)
        return
    owners = [account["name"], *(org["name"] for org in account.get("orgs", []) if org.get("roleInOrg") != "read")]
    if owner.lower() not in map(str.lower, owners):
        raise InputError(f"The token has no permission to create {repo_id}; it can write under {', '.join(owners)}.")


def check_access(
    repo_id: str | None,
    *,
    token: str | None = None,
    private: bool | None = None,
    revision: str | None = None,
    old_exports: str | None = None,
) -> None:
    """Raise InputError if `publish` would refuse a new model with these arguments, as far as the Hub says by now."""
    parse_old_exports(old_exports)
    repo_id = validate_id(repo_id)
    api = HfApi(token=find_token(token))
    try:
        with_retries(lambda: _test(api, repo_id, private, revision, old_exports))
    except InputError:
        raise
    except HUB_ERRORS as error:
        # A mirror may lack these routes, and the Hub may be back by the end; the push can be repeated either way.
        if status_of(error) not in (404, 405, 501) and not is_passing(error):
            raise InputError(f"Pushing to {repo_id} would fail: {explain(error)}.") from error
        print(f"Warning: the token could not be tested, so the push may fail: {explain(error)}.", file=sys.stderr)
