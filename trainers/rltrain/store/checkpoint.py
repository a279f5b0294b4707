"""The checkpoint format, and finding checkpoints in a behavior's folder."""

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

from rltrain.algorithms.base.factory import build_policy
from rltrain.config.loading import behavior_from_dict
from rltrain.config.reader import merged
from rltrain.config.settings import BehaviorConfig, NetworkSettings
from rltrain.envs.unity.decoding import has_one_hot_frames, is_one_tag_grid
from rltrain.errors import UserError, first_line
from rltrain.networks.policy import Policy
from rltrain.specs import BehaviorSpec
from rltrain.store.files import HELD, SPARE, with_retries

log = logging.getLogger(__name__)


FORMAT = 3
LATEST = "checkpoint.pt"
BEST = "best.pt"
# Selects the checkpoint that `<Behavior>.onnx` was exported from: the latest, unless best.pt is clearly better.
SHIPPED = "shipped"
RUN_PARTS = {"random", "lessons", "self_play", "scores"}  # the keys of `Checkpoint.run` that every format has
RESULT = "result"  # an optional key of `Checkpoint.run`, which holds the evaluation `Result` of these weights
SHIPS_BEST = "ships_best"  # a key of `Checkpoint.run`: true if best.pt is clearly better than this checkpoint


class DamagedCheckpoint(UserError):
    """The file cannot be read, or a part of it is missing."""


@attrs.frozen
class Result:
    """The evaluation score of one set of weights. `ci95` is half the width of its 95% confidence interval."""

    score: float
    ci95: float
    episodes: int
    name: str = "score"  # what was scored: "score" for the reward, or the name in `score_by`

    @staticmethod
    def stored_in(run: Mapping[str, Any]) -> Result | None:
        """Read the result from `Checkpoint.run`. Returns None if those weights were not evaluated."""
        return Result(**run[RESULT]) if run.get(RESULT) else None

    def __str__(self) -> str:
        # Round first and then format with `g`, so that 100 is not shown as 1e+02.
        score, interval = (f"{float(rounded):g}" for rounded in (f"{self.score:.4g}", f"{self.ci95:.2g}"))
        return f"{self.name} {score} +/- {interval} over {self.episodes} episodes"


@attrs.frozen(eq=False)
class Checkpoint:
    """The saved state of one behavior at one step. The file holds only tensors and plain data."""

    behavior: str
    step: int
    spec: BehaviorSpec
    settings: dict[str, Any]  # the behavior's config, with all defaults
    trainer: dict[str, Any]  # the trainer's networks and optimizers, as `trainer_state` returns them
    run: dict[str, Any]  # the random state, the scores and each hook's state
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
                f"{path} was written by mlagents-learn. To continue from it, train under a new --run-id "
                "with --initialize-from."
            )
        # The step becomes part of file names, so it must be an integer.
        if not (isinstance(data.get("format"), int) and isinstance(data.get("step", 0), int)):
            raise UserError(f"{path} is not a checkpoint of rltrain or ML-Agents.")
        if data["format"] > FORMAT:
            raise UserError(f"{path} has format {data['format']}, and this rltrain reads up to {FORMAT}. Upgrade it.")
        if missing := attrs.fields_dict(Checkpoint).keys() - data.keys() or RUN_PARTS - data["run"].keys():
            raise DamagedCheckpoint(f"{path} lacks the part '{min(missing)}'. Choose another with --checkpoint.")
        spec = cattrs.structure(data["spec"], BehaviorSpec)
        if data["format"] == 1:
            spec = as_formerly_decoded(spec)
        # Fill in the defaults of network settings that were added after the checkpoint was written.
        settings = merged({"network_settings": attrs.asdict(NetworkSettings())}, data["settings"])
        fields = {name: data[name] for name in ("behavior", "step", "trainer", "run", "format")}
        return Checkpoint(spec=spec, settings=settings, **fields)

    @property
    def config(self) -> BehaviorConfig:
        return behavior_from_dict(self.settings, f"the checkpoint of '{self.behavior}'")

    @property
    def network(self) -> NetworkSettings:
        """The network settings. Unlike `config`, this works if the run's plugins are not installed."""
        return cattrs.structure(self.settings["network_settings"], NetworkSettings)

    def is_as_smooth_as(self, other: Checkpoint) -> bool:
        """Whether both have the same `action_smoothing`. It costs score, so only then does a higher score decide."""
        return self.network.action_smoothing == other.network.action_smoothing

    def spec_for(self, live: BehaviorSpec) -> BehaviorSpec:
        """Return the environment's spec `live`, with the sensor and action scales that these networks trained on."""
        if not self.spec.fits(live):
            table = self.spec.beside(live, ("checkpoint", "environment"))
            raise UserError(
                f"The sensors or actions of '{self.behavior}' have changed since its checkpoint. "
                f"Change them back, or keep the agent under a new --run-id with --initialize-from.\n{table}"
            )
        # Keep the action scale that the policy was trained on. From format 2 on, a checkpoint without spaces was
        # trained on demos alone, and has no such scale.
        if self.spec.spaces or self.format == 1:
            live = live.with_action_scale_of(self.spec)
        live = live.with_statistics(self.spec.spaces.statistics if self.spec.spaces else None)
        pairs = zip(live.observations, self.spec.observations, strict=True)
        return attrs.evolve(live, observations=tuple(attrs.evolve(new, scale=old.scale) for new, old in pairs))

    def policy(self) -> Policy:
        """Rebuild the stored policy, on the CPU."""
        policy = build_policy(self.spec, self.config)
        try:
            policy.load_state_dict(self.trainer["policy"])
        except (KeyError, RuntimeError) as error:
            raise DamagedCheckpoint(
                f"The policy in the checkpoint of '{self.behavior}' is incomplete ({' '.join(str(error).split())}). "
                "Choose another with --checkpoint."
            ) from error
        return policy


def as_formerly_decoded(spec: BehaviorSpec) -> BehaviorSpec:
    """Return `spec` with one-tag grid sensors scaled by 1/3, as ML-Agents and checkpoint format 1 decoded them."""
    for each in spec.observations if spec.unity_version is None else ():
        # Only PNG-compressed grids were decoded that way. An `mlagents_envs.BaseEnv` returns floats and does not say
        # whether they were compressed, so this can only warn.
        if each.dtype == "float32" and has_one_hot_frames(each):
            log.warning("If the sensor %s is compressed, these networks were trained on a third of its value.", each)
    sensors = (attrs.evolve(each, scale=1 / 3) if is_one_tag_grid(each) else each for each in spec.observations)
    return attrs.evolve(spec, observations=tuple(sensors))


def read_data(path: Path) -> dict[str, Any]:
    """Load a checkpoint file onto the CPU, without running any code from it."""
    try:
        file = io.BytesIO(with_retries(path.read_bytes))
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
        raise DamagedCheckpoint(f"{path} is cut short, damaged or not a checkpoint ({first_line(error)}).") from error
    return data if isinstance(data, dict) else {}


def is_from_mlagents(data: dict[str, Any]) -> bool:
    return "Policy" in data and "format" not in data


def numbered(folder: Path) -> dict[int, Path]:
    """Return the `<Behavior>-<step>.pt` files by step, oldest first."""
    files = folder.iterdir() if folder.is_dir() else ()
    matches = (re.fullmatch(rf"{re.escape(folder.name)}-(\d+)\.pt", file.name) for file in files)
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def find(folder: Path, which: str = "latest") -> tuple[dict[str, Any], Path]:
    """Return the data and the file of a checkpoint in a behavior's folder.

    `which` is `latest` (the newest undamaged checkpoint), `best`, `shipped` (the latest, unless best.pt is clearly
    better) or a step. Behaviors save at different steps, so a step selects the newest checkpoint up to that step.
    """
    if which == SHIPPED:
        return find_shipped(folder)
    steps = numbered(folder)
    if which != "latest":
        earlier = [path for step, path in steps.items() if which.isdecimal() and step <= int(which)]
        path = folder / BEST if which == "best" else earlier[-1] if earlier else None
        if path is None or not path.exists():
            choices = ["latest", *["best"] * (folder / BEST).exists(), *map(str, steps)]
            raise UserError(f"{folder} has no checkpoint '{which}'. It has: {', '.join(choices)}.")
        log.info("Using %s.", path)
        return read_data(path), path
    latest = [folder / LATEST]
    if (folder / SPARE).exists():
        latest = sorted([*latest, folder / SPARE], key=step_of, reverse=True)
    for path in [*latest, *reversed(steps.values()), folder / BEST]:
        try:
            if path.exists():
                return read_data(path), path
        except DamagedCheckpoint as error:
            log.warning("%s Using the newest intact checkpoint instead.", error)
    raise UserError(f"{folder} holds no intact checkpoint. Restore one, or start over with --force.")


def find_shipped(folder: Path) -> tuple[dict[str, Any], Path]:
    data, path = find(folder)
    if data.get("run", {}).get(SHIPS_BEST) and (best := folder / BEST).exists():
        with contextlib.suppress(DamagedCheckpoint):
            return read_data(best), best
    return data, path


def load(folder: Path, which: str = "latest") -> Checkpoint:
    return Checkpoint.from_data(*find(folder, which))


def step_of(path: Path) -> int:
    """Return the step of a checkpoint file, or -1 if the file is missing or damaged."""
    try:
        return read_data(path).get("step", -1) if path.exists() else -1
    except DamagedCheckpoint:
        return -1
