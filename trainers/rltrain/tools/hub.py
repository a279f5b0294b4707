"""`rltrain push` and `rltrain pull`: publishes runs on the Hugging Face Hub, and downloads them."""

import contextlib
import functools
import io
import json
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

import torch
import yaml
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.summary.writer.record_writer import RecordWriter

from rltrain.config import trust
from rltrain.config.loading import CONFIGURATION
from rltrain.config.publishing import public
from rltrain.envs.opening import split_prefix
from rltrain.errors import RltrainError, UserError, first_line, how_to_install
from rltrain.store import checkpoint
from rltrain.store.files import with_retries

log = logging.getLogger(__name__)

try:
    import huggingface_hub
    from huggingface_hub import errors
except ImportError as error:
    raise UserError(f"push and pull need huggingface-hub. {how_to_install('hub')}") from error

_LOG_IN = "Log in with 'hf auth login', or set HF_TOKEN"


@contextlib.contextmanager
def hub_for(repo_id: str) -> Iterator[huggingface_hub.HfApi]:
    """Yield a Hub client, and turn its errors into clear messages. The client finds the user's token by itself."""
    try:
        huggingface_hub.utils.validate_repo_id(repo_id)
    except errors.HFValidationError as error:
        raise UserError(f"'{repo_id}' cannot name a model on the Hub. Write it as user/name.") from error
    try:
        yield huggingface_hub.HfApi(library_name="rltrain")
    except RltrainError:
        raise
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{repo_id} has no such revision. Give a branch, a tag or a commit.") from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(f"The Hub has no model {repo_id} that you may see. Check the name. {_LOG_IN}.") from error
    except Exception as error:  # the error types depend on the HTTP library, which differs between releases
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            raise UserError(f"The Hub denies access to {repo_id}. {_LOG_IN}. A push needs a write token.") from error
        raise RltrainError(f"The transfer of {repo_id} has failed: {first_line(error).rstrip('.')}.") from error


CARD = "README.md"
CONFIG_AS_JSON = "config.json"
STATUS = "run_logs/training_status.json"
TIMERS = "run_logs/timers.json"  # never pushed, as mlagents-learn writes its command line there

_ABOUT_THE_RUN = {CONFIGURATION, CARD, CONFIG_AS_JSON, STATUS, TIMERS}
# Matches the files in a behavior's folder. A name from the Hub becomes a local path, so the pattern must not allow one
# that leads out of the folder on any system.
_OF_A_BEHAVIOR = re.compile(
    r"(?P<folder>[^./\\:][^/\\:]*)/"
    r"((checkpoint(\.spare)?|best|(?P=folder)-(?P<step>\d+))\.(?P<kind>pt|onnx|gif)"
    r"|events\.out\.tfevents\.[\w.-]+(?<!\.unfinished)(?<!\.earlier))"
)


def last_steps(names: Iterable[str]) -> dict[str, int]:
    """Return the step of the last numbered checkpoint, for each behavior folder among these file names."""
    steps: dict[str, int] = {}
    for match in map(_OF_A_BEHAVIOR.fullmatch, sorted(names)):
        if match and match["kind"] == "pt":
            steps[match["folder"]] = max(steps.get(match["folder"], 0), int(match["step"] or 0))
    return steps


def shared(names: Iterable[str]) -> list[str]:
    """Select the relative paths to push or pull: a trainer's files, except replay buffers and player logs."""
    names = sorted(names)
    at_the_top = _ABOUT_THE_RUN | {f"{folder}.onnx" for folder in last_steps(names)}
    return [name for name in names if name in at_the_top or _OF_A_BEHAVIOR.fullmatch(name)]


def pull(repo_id: str, run_dir: Path, revision: str | None) -> None:
    """Download a run. The folder appears only once it is complete."""
    if run_dir.exists():
        raise UserError(f"{run_dir} exists, and a pull replaces nothing. Choose another --run-id, or delete it.")
    with hub_for(repo_id) as hub:
        model = hub.model_info(repo_id, revision=revision)
        names = shared(file.rfilename for file in model.siblings or ())
        if not last_steps(names):
            raise UserError(f"{repo_id} holds no checkpoint of rltrain or ML-Agents. Check the name.")
        run_dir.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".pull-", dir=run_dir.parent, ignore_cleanup_errors=True) as scratch:
            draft = Path(scratch, "run")
            for name in names:
                fetched = hub.hf_hub_download(repo_id, name, revision=model.sha, local_dir=Path(scratch, "download"))
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                with_retries(functools.partial(Path(fetched).rename, draft / name))
            trust.mark_as_pulled(run_dir)
            with_retries(lambda: draft.rename(run_dir))


ENV_KEYS = ("env_settings.env_path", "env_settings.env_kwargs", "env_settings.wrappers")
NOT_COPIED = (CONFIGURATION, CONFIG_AS_JSON, CARD, TIMERS)


def files_to_publish(run_dir: Path, repo_id: str, included: Sequence[str] = ()) -> dict[str, bytes]:
    """Return the contents to upload, by path. `included` names the settings whose free text may be published."""
    paths = [path for pattern in ("*", "*/*") for path in run_dir.glob(pattern)]
    own = [path for path in paths if path.is_file() and not path.is_symlink() and not path.parent.is_symlink()]
    names = shared(path.relative_to(run_dir).as_posix() for path in own)
    if not (steps := last_steps(names)):
        raise UserError(f"{run_dir} holds no checkpoint. Give a run's folder, such as results/my-run.")

    whole = _config_of(run_dir)
    config, withheld = public(whole, included)
    adapter, _ = split_prefix((whole.get("env_settings") or {}).get("env_path"))
    card = model_card(repo_id, config, steps, adapter == "unity", withheld)
    # Some of the env's settings are not published, so mark the env as unknown. Otherwise `rltrain eval` would silently
    # play it with other settings.
    if adapter != "unity" and any(key.startswith(ENV_KEYS) for key in withheld):
        config["env_settings"]["env_path"] = trust.WITHHELD_ENV
    if withheld:
        log.info(
            "These can hold free text, and are not published: %s. To publish one, pass --include KEY.",
            ", ".join(withheld),
        )
    files = {_without_host(name): scrubbed(run_dir / name, included) for name in names if name not in NOT_COPIED}
    files[CONFIGURATION] = yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode()
    files[CONFIG_AS_JSON] = json.dumps(config, default=str).encode()
    files[CARD] = card.encode()
    return files


def push(files: dict[str, bytes], repo_id: str, message: str, private: bool) -> str:
    """Upload the files, and return the model's URL."""
    with hub_for(repo_id) as hub:
        repo = hub.create_repo(repo_id, private=private or None, exist_ok=True)
        if private and not hub.model_info(repo.repo_id).private:
            raise UserError(f"{repo.repo_id} exists and is public. Make it private on the Hub, or choose another name.")
        # Delete an earlier push's checkpoints, which would be mistaken for this run's.
        stale = [name for name in shared(hub.list_repo_files(repo.repo_id)) if name not in files]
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


def model_card(
    repo_id: str, config: Mapping[str, Any], last_steps: Mapping[str, int], is_unity: bool, withheld: list[str]
) -> str:
    """Write the README. `config` is the published config, and `withheld` lists the keys that were left out of it."""
    adapter, target = split_prefix((config.get("env_settings") or {}).get("env_path"))
    behaviors = [unquote(folder) for folder in last_steps]
    tags = [*behaviors, "deep-reinforcement-learning", "reinforcement-learning"]
    if is_unity:
        tags += [f"ML-Agents-{behavior}" for behavior in behaviors]
    header = {"library_name": "ml-agents" if is_unity else "rltrain", "tags": tags}

    rows = []
    for behavior, (folder, step) in zip(behaviors, last_steps.items(), strict=True):
        settings = (config.get("behaviors") or {}).get(behavior) or config.get("default_settings") or {}
        rows.append(f"| {behavior} | {settings.get('trainer_type', 'ppo')} | {step:,} | `{folder}.onnx` |")
    name = repo_id.rpartition("/")[2]
    needs_env = " --env YOUR_BUILD" if is_unity else "" if target else " --env YOUR_ENV"
    where = "a Unity ML-Agents scene" if is_unity else f"`{adapter}:{target}`" if target else "a Python environment"
    lines = [
        f"---\n{yaml.safe_dump(header, allow_unicode=True)}---\n",
        f"# {name}\n",
        f"Agents for {where}. `configuration.yaml` has the settings, and the event files have the curves.\n",
        *[f"These settings are not published: {', '.join(f'`{key}`' for key in withheld)}.\n"] * bool(withheld),
        "| Behavior | Trainer | Steps | Model |\n|---|---|---|---|",
        *rows,
        "\nTo score them with rltrain, and to train on from them:\n",
        "```sh",
        f"rltrain pull {repo_id}",
        f"rltrain eval results/{name}{needs_env}",
        f"rltrain results/{name}/configuration.yaml --run-id more --initialize-from results/{name}{needs_env}",
        "```\n",
    ]
    return "\n".join(lines)


def scrubbed(path: Path, included: Sequence[str]) -> bytes:
    """Return the file as it may be published. `included` is as for `public`."""
    if path.suffix == ".pt":
        return _checkpoint(path, included)
    if path.name.startswith("events."):
        return _events(path)
    return _status(path) if path.suffix == ".json" else path.read_bytes()


def _checkpoint(path: Path, included: Sequence[str]) -> bytes:
    """Return a checkpoint's bytes without the settings that could hold a secret, such as paths."""
    data = checkpoint.read_data(path)
    behavior = data.get("behavior")
    included = [each.replace("default_settings", "behaviors.*", 1) for each in included]
    has_changed = False

    def scrub(state: dict[str, Any]) -> None:
        nonlocal has_changed
        for key, item in state.items():
            if key == "settings" and isinstance(item, dict):
                kept, withheld = public({"behaviors": {behavior: item}}, included)
                state[key] = kept["behaviors"][behavior]
                has_changed |= bool(withheld)
            elif isinstance(item, dict):
                scrub(item)

    scrub(data)
    if not has_changed:
        return path.read_bytes()
    torch.save(data, file := io.BytesIO())
    return file.getvalue()


def _events(path: Path) -> bytes:
    """Return an event file with only its curves. Other records can hold text, such as ML-Agents' settings."""
    records = RecordWriter(file := io.BytesIO())
    for event in LegacyEventFileLoader(str(path)).Load():
        are_curves = event.HasField("summary") and all(map(_is_curve, event.summary.value))
        if are_curves or event.WhichOneof("what") in ("file_version", "session_log"):
            records.write(event.SerializeToString())
    return file.getvalue()


def _is_curve(value: Any) -> bool:
    return value.WhichOneof("value") in ("simple_value", "histo") or value.metadata.plugin_data.plugin_name == "scalars"


def _without_host(name: str) -> str:
    """Remove the computer's name, which ML-Agents puts into the name of an event file between numbers."""
    return re.sub(r"(?<=/events\.out\.tfevents\.)(\d+)\..+?(?=\.\d+\.\d+$)", r"\1.host", name)


def _status(path: Path) -> bytes:
    """Return training_status.json with each path shortened to its file name."""

    def shortened(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shortened(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(shortened, value))
        return PureWindowsPath(value).name if isinstance(value, str) else value

    try:
        return json.dumps(shortened(json.loads(path.read_bytes())), indent=4).encode()
    except ValueError as error:
        raise UserError(f"{path} is damaged. Delete it, as the run works without it.") from error
