"""Loads the config that is being tuned, and derives each trial's config from it."""

import contextlib
import json
import logging
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from rltrain import registry
from rltrain.config.auto_settings import AUTO
from rltrain.config.loading import Override, load_config, missing_files, override, to_data
from rltrain.config.settings import Config, EnvSettings, TuningSettings
from rltrain.envs.opening import split_prefix
from rltrain.errors import UserError, did_you_mean
from rltrain.run.plan import resolve
from rltrain.store.files import write_for_user
from rltrain.tuning.search_space import SearchSpace, Values

PLAY_BUTTON_SECONDS = 3600  # how long a trial waits for the user to press Play


class SearchConfig:
    """The config to tune, and its search space. Raises UserError if the trials' scores could not be compared."""

    def __init__(self, file: Path, overrides: Sequence[Override]) -> None:
        self._file = file
        self._overrides = list(overrides)
        self.config = config = load_config(file, overrides)
        self.tuning = config.tuning or TuningSettings()
        self.name = f"{config.checkpoint_settings.run_id}-tuning"
        self.folder = Path(config.checkpoint_settings.results_dir, self.name)
        plan = resolve(config, overrides)
        if plan.has_ranks:
            raise UserError("tune does not run under torchrun. Use --jobs, or --storage on several machines.")

        self.behavior_name = self._chosen_behavior()  # None for all behaviors that use default_settings
        behavior = config.behaviors[self.behavior_name] if self.behavior_name else config.default_settings
        assert behavior
        self.behavior = behavior
        self._prefix = f"behaviors.{self.behavior_name}." if self.behavior_name else "default_settings."
        self._refuse_what_cannot_be_scored()

        env = config.env_settings
        is_editor = split_prefix(env.env_path) == ("unity", None)
        self.is_started_by_hand = (is_editor or env.attach) and plan.sampling != "offline"
        self.space = SearchSpace(behavior, self.tuning, self._fixed_paths())

    def keep_copy(self) -> None:
        """Copy the config into the search's folder, so that the user can edit the original during the search."""
        data = self._file.read_bytes()
        self._file = self.folder / f"given-{zlib.crc32(data):08x}.yaml"
        write_for_user(self._file, data)

    def comparable_settings(self) -> dict[str, Any]:
        """Return the settings that must stay the same during a search, for trials' scores to be comparable."""
        whole = to_data(self.config)
        env_keys = ["env_args", "env_kwargs", "num_envs", "num_areas", "agents", "wrappers", "vectorized"]
        if split_prefix(self.config.env_settings.env_path)[0] != "unity":
            env_keys.append("env_path")
        sections = ("behaviors", "default_settings", "fixed_models", "environment_parameters")
        shared = {key: whole[key] for key in sections}
        shared["env_settings"] = {key: whole["env_settings"][key] for key in env_keys}
        shared["initialize_from"] = self.config.checkpoint_settings.initialize_from
        ranges = {path: {"range": span} for path, span in self.space.described().items()}
        shared["tuning"] = {"behavior": self.behavior_name, "steps": self.tuning.steps, "ranges": ranges}
        return json.loads(json.dumps(shared, default=repr))

    def with_values(self, values: Values, more: Sequence[Override] = ()) -> Config:
        """Load the config with a trial's `values` as overrides. Defaults that depend on them are computed anew."""
        drawn = [override(self._prefix + path, value, "tuning") for path, value in values.items()]
        with _without_warnings():
            config = load_config(self._file, [*self._overrides, *drawn, *more])
        new_run = attrs.evolve(config.checkpoint_settings, force=False, resume=False, load_model=False, inference=False)
        return attrs.evolve(config, checkpoint_settings=new_run, tuning=None)

    def for_run(self, values: Values, run: str, seed: int, steps: int | None, is_parallel: bool) -> Config:
        settings: dict[str, Any] = {
            "checkpoint_settings.run_id": f"{self.name}/{run}",
            "checkpoint_settings.export_to": None,  # a trial must not replace the game's model
            "env_settings.seed": seed % 2**31,
            "dashboard_port": None,
            "evaluation": None,
        }
        # Trials are compared at equal steps, so none may stop by itself.
        if steps or any(each.stops_by_itself for each in self.config.behavior_configs):
            settings["behaviors.*.max_steps"] = steps or self.behavior.planned_steps
        if is_parallel:
            settings["env_settings.base_port"] = None
            settings["torch_settings.threads"] = self.config.torch_settings.threads or 1
        if self.is_started_by_hand and self.config.env_settings.timeout_wait == EnvSettings().timeout_wait:
            settings["env_settings.timeout_wait"] = PLAY_BUTTON_SECONDS
        config = self.with_values(values, [override(path, value, "tuning") for path, value in settings.items()])
        with _without_warnings():
            return resolve(config, self._overrides).config

    def _chosen_behavior(self) -> str | None:
        names = [name for name in self.config.behaviors if name not in self.config.fixed_models]
        wanted = self.tuning.behavior
        if wanted in names:
            return wanted
        if wanted is None and len(names) <= 1:
            return next(iter(names), None)
        raise UserError(f"Name one of the config's behaviors with --behavior. {did_you_mean(wanted or '', names)}")

    def _refuse_what_cannot_be_scored(self) -> None:
        if self.behavior.trainer_type == AUTO:
            raise UserError(
                "trainer_type: auto has no settings yet. Train with it for a moment, and tune that run's "
                "configuration.yaml, which holds what it chose."
            )
        if self.behavior.self_play:
            raise UserError(
                "Reward under self-play does not say how strong a policy is, so trials cannot be compared. "
                "Tune against a fixed opponent, without the self_play section."
            )
        for name, parameter in self.config.environment_parameters.items():
            if len(parameter.curriculum) > 1:
                raise UserError(
                    f"'{name}' has a curriculum, and rewards from different lessons cannot be compared. "
                    f"Tune in one lesson, with --set environment_parameters.{name}=VALUE."
                )
        if missing := missing_files(self.config):
            raise UserError(f"{missing[0]} does not exist. Check the path.")

    def _fixed_paths(self) -> list[str]:
        """List the settings that the search must not vary.

        Those are the ones given by `--set`, the network of a run that starts from a checkpoint, and the reward signals
        of a trainer that has no env.
        """
        prefixes = ("behaviors.*.", self._prefix)
        fixed = [path.removeprefix(each) for path, _ in self._overrides for each in prefixes if path.startswith(each)]
        if self.behavior.init_path or self.config.checkpoint_settings.initialize_from:
            fixed.append("network_settings")
        if not registry.load("trainers", self.behavior.trainer_type).needs_env:
            fixed.append("reward_signals")
        return fixed


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Hide the config's warnings, which were shown when it was first loaded."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
