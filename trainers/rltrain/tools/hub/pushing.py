"""Publishes a run as one commit."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rltrain.config import trust
from rltrain.config.loading import CONFIGURATION
from rltrain.config.publishing import public
from rltrain.envs.opening import split_prefix
from rltrain.errors import UserError, first_line
from rltrain.tools.hub import layout
from rltrain.tools.hub.card import model_card
from rltrain.tools.hub.client import hub_for, huggingface_hub
from rltrain.tools.hub.scrubbing import scrubbed

log = logging.getLogger(__name__)

MAKE_THE_ENV = ("env_settings.env_path", "env_settings.env_kwargs", "env_settings.wrappers")
WRITTEN_ANEW_OR_PRIVATE = (CONFIGURATION, layout.CONFIG_AS_JSON, layout.CARD, layout.TIMERS)


def files_to_publish(run_dir: Path, repo_id: str, included: Sequence[str] = ()) -> dict[str, bytes]:
    """By their paths in the repository. `included` are the dotted keys whose free text is published."""
    paths = [path for pattern in ("*", "*/*") for path in run_dir.glob(pattern)]
    own = [path for path in paths if path.is_file() and not path.is_symlink() and not path.parent.is_symlink()]
    names = layout.shared(path.relative_to(run_dir).as_posix() for path in own)
    if not (last_steps := layout.last_steps(names)):
        raise UserError(f"{run_dir} holds no checkpoint. Give a run's folder, such as results/my-run.")

    whole = _config_of(run_dir)
    config, withheld = public(whole, included)
    adapter, _ = split_prefix((whole.get("env_settings") or {}).get("env_path"))
    card = model_card(repo_id, config, last_steps, adapter == "unity", withheld)
    if adapter != "unity" and any(key.startswith(MAKE_THE_ENV) for key in withheld):  # or it would play another game
        config["env_settings"]["env_path"] = trust.WITHHELD_ENV
    if withheld:
        log.info(
            "These can hold free text, and are not published: %s. To publish one, pass --include KEY.",
            ", ".join(withheld),
        )
    files = {name: scrubbed(run_dir / name, included) for name in names if name not in WRITTEN_ANEW_OR_PRIVATE}
    files[CONFIGURATION] = yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode()
    files[layout.CONFIG_AS_JSON] = json.dumps(config, default=str).encode()
    files[layout.CARD] = card.encode()
    return files


def push(files: dict[str, bytes], repo_id: str, message: str, private: bool) -> str:
    """Returns the model's address."""
    with hub_for(repo_id) as hub:
        repo = hub.create_repo(repo_id, private=private or None, exist_ok=True)
        if private and not hub.model_info(repo.repo_id).private:
            raise UserError(f"{repo.repo_id} exists and is public. Make it private on the Hub, or choose another name.")
        # An earlier push's checkpoints would pass for this run's.
        stale = [name for name in layout.shared(hub.list_repo_files(repo.repo_id)) if name not in files]
        operations: list[Any] = [huggingface_hub.CommitOperationDelete(name) for name in stale]
        operations += [huggingface_hub.CommitOperationAdd(name, data) for name, data in files.items()]
        hub.create_commit(repo.repo_id, operations, commit_message=message)
    return str(repo)


def _config_of(run_dir: Path) -> dict[str, Any]:
    file = run_dir / CONFIGURATION
    try:
        config = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {file}: {first_line(error)}. Restore it.") from error
    if not isinstance(config, dict):
        raise UserError(f"{file} holds no settings. Restore it.")
    return config
