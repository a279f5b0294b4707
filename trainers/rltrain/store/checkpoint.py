"""The checkpoint format, and finding the right one in a behavior's folder."""

from __future__ import annotations

import contextlib
import io
import logging
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import cattrs
import torch

from rltrain import registry
from rltrain.config.loading import behavior_from_dict
from rltrain.config.reader import merged
from rltrain.config.settings import BehaviorConfig, NetworkSettings
from rltrain.envs.unity.decoding import has_one_hot_frames, is_one_tag_grid
from rltrain.errors import UserError, first_line
from rltrain.networks.policy import Policy
from rltrain.specs import BehaviorSpec
from rltrain.store.files import HELD, SPARE, patiently

log = logging.getLogger(__name__)


FORMAT = 3
LATEST = "checkpoint.pt"
BEST = "best.pt"
RUN_PARTS = {"random", "lessons", "self_play", "scores"}


class DamagedCheckpoint(UserError):
    """The file cannot be read, or a part of it is missing."""


@attrs.frozen(eq=False)
class Checkpoint:
    """One behavior at one step. On disk it is tensors and plain data only."""

    behavior: str
    step: int
    spec: BehaviorSpec
    settings: dict[str, Any]  # its entry of `behaviors:`, in full
    trainer: dict[str, Any]  # `Trainer.state_dict()`
    run: dict[str, Any]  # random state, lessons, opponents and scores, by owner
    format: int = FORMAT

    def to_bytes(self) -> bytes:
        fields = attrs.asdict(self, recurse=False) | {"spec": attrs.asdict(self.spec)}
        file = io.BytesIO()
        torch.save(fields, file)
        return file.getvalue()

    @staticmethod
    def read(path: Path) -> Checkpoint:
        return Checkpoint.from_data(read_data(path), path)

    @staticmethod
    def from_data(data: dict[str, Any], path: Path) -> Checkpoint:
        if is_from_mlagents(data):
            raise UserError(
                f"{path} was written by mlagents-learn. To take that run over, train under a new --run-id "
                "with --initialize-from."
            )
        if not isinstance(data.get("format"), int):
            raise UserError(f"{path} is not a checkpoint of rltrain or ML-Agents.")
        if data["format"] > FORMAT:
            raise UserError(f"{path} has format {data['format']}, and this rltrain reads up to {FORMAT}. Upgrade it.")
        if missing := attrs.fields_dict(Checkpoint).keys() - data.keys() or RUN_PARTS - data["run"].keys():
            raise DamagedCheckpoint(f"{path} lacks the part '{min(missing)}'. Choose another with --checkpoint.")
        spec = cattrs.structure(data["spec"], BehaviorSpec)
        if data["format"] == 1:
            spec = as_formerly_decoded(spec)
        settings = merged({"network_settings": attrs.asdict(NetworkSettings())}, data["settings"])  # with later keys
        fields = {name: data[name] for name in ("behavior", "step", "trainer", "run", "format")}
        return Checkpoint(spec=spec, settings=settings, **fields)

    @property
    def config(self) -> BehaviorConfig:
        return behavior_from_dict(self.settings, f"the checkpoint of '{self.behavior}'")

    @property
    def network(self) -> NetworkSettings:
        """Unlike `config`, it needs none of the plugins that the settings name."""
        return cattrs.structure(self.settings["network_settings"], NetworkSettings)

    def spec_for(self, live: BehaviorSpec) -> BehaviorSpec:
        """The environment's spec, with each sensor and action on the scale that these networks know."""
        if not self.spec.fits(live):
            table = self.spec.beside(live, ("checkpoint", "environment"))
            raise UserError(
                f"The sensors or actions of '{self.behavior}' have changed since its checkpoint. "
                f"Change them back, or keep the agent under a new --run-id with --initialize-from.\n{table}"
            )
        if self.spec.spaces or self.format == 1:  # or it has learned from demos alone
            live = live.with_action_scale_of(self.spec)
        live = live.with_statistics(self.spec.spaces.statistics if self.spec.spaces else None)
        pairs = zip(live.observations, self.spec.observations, strict=True)
        return attrs.evolve(live, observations=tuple(attrs.evolve(new, scale=old.scale) for new, old in pairs))

    def policy(self) -> Policy:
        config = self.config
        with torch.random.fork_rng(devices=[]):
            policy = registry.load("trainers", config.trainer_type).make_policy(self.spec, config)
        try:
            policy.load_state_dict(self.trainer["policy"])
        except (KeyError, RuntimeError) as error:
            raise DamagedCheckpoint(
                f"The policy in the checkpoint of '{self.behavior}' is not whole ({' '.join(str(error).split())}). "
                "Choose another with --checkpoint."
            ) from error
        return policy


def as_formerly_decoded(spec: BehaviorSpec) -> BehaviorSpec:
    """Format 1 and ML-Agents trained on a third of a one-tag grid's value, so their networks go on seeing that."""
    for each in spec.observations if spec.unity_version is None else ():
        if each.dtype == "float32" and has_one_hot_frames(each):  # through a BaseEnv, which hides the compression
            log.warning("If the sensor %s is compressed, these networks were trained on a third of its value.", each)
    sensors = (attrs.evolve(each, scale=1 / 3) if is_one_tag_grid(each) else each for each in spec.observations)
    return attrs.evolve(spec, observations=tuple(sensors))


def read_data(path: Path) -> dict[str, Any]:
    """Onto the CPU, whichever device wrote it, and without running any code from the file."""
    try:
        file = io.BytesIO(patiently(path.read_bytes))
        with zipfile.ZipFile(file) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
        file.seek(0)
        data = torch.load(file, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise UserError(f"There is no checkpoint at {path}.") from None
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. {HELD}") from error
    except Exception as error:
        raise DamagedCheckpoint(f"{path} is cut short, damaged or no checkpoint ({first_line(error)}).") from error
    return data if isinstance(data, dict) else {}


def is_from_mlagents(data: dict[str, Any]) -> bool:
    return "Policy" in data and "format" not in data


def numbered(folder: Path) -> dict[int, Path]:
    """The `<Behavior>-<step>.pt` files by step, oldest first."""
    files = folder.iterdir() if folder.is_dir() else ()
    matches = (re.fullmatch(rf"{re.escape(folder.name)}-(\d+)\.pt", file.name) for file in files)
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def find(folder: Path, which: str = "latest") -> tuple[dict[str, Any], Path]:
    """The data of `latest`, `best` or a step, and its file. `latest` is the newest one that is whole."""
    steps = numbered(folder)
    if which != "latest":
        # Behaviors save at different steps, so a step stands for the newest checkpoint up to it.
        earlier = [path for step, path in steps.items() if which.isdecimal() and step <= int(which)]
        path = folder / BEST if which == "best" else earlier[-1] if earlier else None
        if path is None or not path.exists():
            choices = ["latest", *["best"] * (folder / BEST).exists(), *map(str, steps)]
            raise UserError(f"{folder} has no checkpoint '{which}'. It has: {', '.join(choices)}.")
        log.info("Using %s.", path)
        return read_data(path), path
    for path in [*_latest_files(folder), *reversed(steps.values()), folder / BEST]:
        try:
            if path.exists():
                return read_data(path), path
        except DamagedCheckpoint as error:
            log.warning("%s Using the newest whole one instead.", error)
    raise UserError(f"{folder} holds no whole checkpoint. Restore one, or start over with --force.")


def _latest_files(folder: Path) -> list[Path]:
    """The further one first. The spare is written while another program holds `pt`."""

    def step_of(path: Path) -> int:
        try:
            return read_data(path).get("step", -1)
        except DamagedCheckpoint:
            return -1

    files = [path for path in (folder / LATEST, folder / SPARE) if path.exists()]
    return sorted(files, key=step_of, reverse=True) if len(files) > 1 else files


def load(folder: Path, which: str = "latest") -> Checkpoint:
    return Checkpoint.from_data(*find(folder, which))


# Keys in the `run` part of a checkpoint.
RESULT = "result"
SHIPS_BEST = "ships_best"  # if true, best.pt is clearly better than this checkpoint, and ships in its place


@attrs.frozen
class Result:
    """The score of one set of weights. The true mean is within ± `ci95` at 95% confidence."""

    score: float
    ci95: float
    episodes: int
    name: str = "score"  # or the measure that `score_by` names

    @staticmethod
    def stored_in(run: Mapping[str, Any]) -> Result | None:
        """From the `run` part of a checkpoint. None if its weights were not evaluated."""
        return Result(**run[RESULT]) if run.get(RESULT) else None

    def __str__(self) -> str:
        return f"{self.name} {self.score:.4g} +/- {self.ci95:.2g} over {self.episodes} episodes"


def find_shipped(folder: Path) -> tuple[dict[str, Any], Path]:
    """The data and the file of the checkpoint that ships: the latest one, unless the best is clearly better."""
    data, path = find(folder)
    if data.get("run", {}).get(SHIPS_BEST) and (best := folder / BEST).exists():
        with contextlib.suppress(DamagedCheckpoint):
            return read_data(best), best
    return data, path
