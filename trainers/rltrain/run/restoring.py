"""Puts a checkpoint into a trainer: all of it to resume, or only the networks to start from."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn

from rltrain.algorithms.trainer import Trainer
from rltrain.config.settings import CheckpointSettings
from rltrain.errors import UserError, did_you_mean
from rltrain.run import checkpoint, mlagents_import
from rltrain.run.checkpoint import Checkpoint
from rltrain.run.folder import RunFolder

log = logging.getLogger(__name__)


def resume(trainer: Trainer, saved: Checkpoint) -> None:
    try:
        _require_same_agent(trainer, saved)
        if saved.settings["trainer_type"] != trainer.config.trainer_type:
            raise ValueError("another trainer")
        trainer.load_state_dict(saved.trainer)
    except (RuntimeError, ValueError, KeyError) as error:
        raise _misfit(trainer, saved, error) from error
    trainer.rng.bit_generator.state = saved.run["random"]["numpy"]
    torch.set_rng_state(saved.run["random"]["torch"])
    if trainer.device.type == "cuda" and "cuda" in saved.run["random"]:
        torch.cuda.set_rng_state(saved.run["random"]["cuda"], trainer.device)


def random_state(trainer: Trainer) -> dict[str, Any]:
    state = {"numpy": trainer.rng.bit_generator.state, "torch": torch.get_rng_state()}
    return state | ({"cuda": torch.cuda.get_rng_state(trainer.device)} if trainer.device.type == "cuda" else {})


def run_to_start_from(settings: CheckpointSettings) -> RunFolder:
    """`--initialize-from` is a run's id or, failing that, its folder."""
    assert settings.initialize_from
    places = [Path(settings.results_dir) / settings.initialize_from, Path(settings.initialize_from)]
    if found := next((run for run in map(RunFolder, places) if run.behaviors()), None):
        return found
    raise UserError(f"--initialize-from: {places[0]} holds no checkpoint. Check the id and --results-dir.")


def starting_point(behavior: str, init_path: str | None, settings: CheckpointSettings) -> Path | None:
    """The file or behavior's folder that `init_path` or `--initialize-from` names."""
    run = run_to_start_from(settings) if settings.initialize_from else None
    if init_path:
        is_bare_name = "/" not in init_path
        path = run.of(behavior) / init_path if run and is_bare_name else Path(init_path).expanduser()
        if not path.exists():
            raise UserError(f"init_path of '{behavior}': there is no checkpoint at {path}.")
        return path
    if run and behavior not in run.behaviors():
        raise UserError(
            f"--initialize-from: {run.path} has no checkpoint of '{behavior}'. "
            f"{did_you_mean(behavior, run.behaviors())} init_path can name any checkpoint for one behavior."
        )
    return run.of(behavior) if run else None


def initialize(trainer: Trainer, path: Path, which: str) -> None:
    """The policy must fit. Critics and signal networks come along if they do. Steps start from zero."""
    data, path = checkpoint.find(path, which) if path.is_dir() else (checkpoint.read_data(path), path)
    if checkpoint.is_from_mlagents(data):
        mlagents_import.load(trainer, data, path)
    else:
        saved = Checkpoint.from_data(data, path)
        _require_same_agent(trainer, saved)
        for name, part in trainer.parts().items():
            if not isinstance(part, nn.Module):
                continue
            if _fits(part, saved.trainer.get(name)) and not _shares_body(part, trainer):
                part.load_state_dict(saved.trainer[name])
            elif name == "policy":
                raise _misfit(trainer, saved, "its weights have other shapes")
    trainer.advance(0)
    log.info("Starting from the networks in %s.", path)


def _fits(module: nn.Module, state: Any) -> bool:
    own = module.state_dict()
    return (
        isinstance(state, Mapping) and own.keys() == state.keys() and all(own[k].shape == state[k].shape for k in own)
    )


def _shares_body(module: nn.Module, trainer: Trainer) -> bool:
    """A shared critic must not overwrite the policy's body with that of a separate one."""
    return module is not trainer.policy and trainer.policy.body in module.modules()


def _require_same_agent(trainer: Trainer, saved: Checkpoint) -> None:
    if not saved.spec.fits(trainer.spec):
        table = saved.spec.beside(trainer.spec, ("checkpoint", "environment"))
        raise UserError(
            f"The sensors or actions of '{saved.behavior}' have changed since its checkpoint. "
            f"Change them back, or train from scratch under a new --run-id.\n{table}"
        )


def _misfit(trainer: Trainer, saved: Checkpoint, cause: object) -> UserError:
    changes = "".join(f"\n  {line}" for line in _differences(saved.settings, attrs.asdict(trainer.config)))
    return UserError(
        f"The checkpoint of '{saved.behavior}' does not fit this config. Change back what alters its "
        f"networks, or train from scratch under a new --run-id. What differs:{changes or f' {cause}'}"
    )


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        was, now = ("set" if isinstance(each, dict) else "absent" if each is None else each for each in (old, new))
        yield f"{path}: was {was}, is now {now}"
