"""`rltrain explain`: the inputs that an agent needs, its worst episodes, and how it uses its actions."""

import logging
from collections import defaultdict
from typing import Any

import attrs
import numpy as np

from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.settings import Config
from rltrain.diagnosis.scene import Survey
from rltrain.errors import UserError
from rltrain.play.episodes import EpisodeTracker
from rltrain.play.evaluation import Score, evaluate
from rltrain.play.messages import Block, Rollout
from rltrain.play.playback import Playback, can_start_envs
from rltrain.specs import BehaviorSpec
from rltrain.tools.ablation import Ablation, Loss
from rltrain.tools.terminal import progress_bar
from rltrain.tools.trained import TrainedRun
from rltrain.tools.values import trainer_with_critic, values_of

log = logging.getLogger(__name__)

SAMPLES = 500  # how many observations are kept as replacements for hidden inputs
WORST_EPISODES = 3
LIMIT = 0.95  # a continuous action of this size or more counts as saturated
# An action saturates if it is at its limit in more than MOST_AT_LIMIT of the steps, and jitters if its mean change per
# step is above MOST_CHANGE. A continuous action that stays below LEAST_SIZE counts as unused, and so does a discrete
# choice that is taken in less than LEAST_SHARE of the steps.
MOST_AT_LIMIT = 0.5
MOST_CHANGE = 0.5
LEAST_SIZE = 0.05
LEAST_SHARE = 0.001


@attrs.frozen(eq=False)
class Episode:
    """One agent's episode, with a row for each decision. The same seed and `number` play it again."""

    number: int  # episodes are numbered from 1, in the order in which they began
    reward: float
    observations: np.ndarray  # [steps, values]: the vector sensors, side by side
    actions: np.ndarray  # [steps, continuous + branches], as the env got them
    rewards: np.ndarray  # [steps]
    values: np.ndarray | None  # [steps], if the model has a critic


@attrs.frozen
class Explanation:
    """The results for one behavior. docs/commands.md describes the fields."""

    spec: BehaviorSpec
    score: Score
    blind_score: Score
    sensors: list[Loss]
    inputs: list[Loss]
    worst_episodes: list[Episode]
    reward_terms: dict[str, float]
    actions: list[dict[str, Any]]


class _Recorder:
    """Keeps one behavior's episodes, the ranges of its inputs, and a uniform sample of its observations."""

    def __init__(self, spec: BehaviorSpec, trainer: Trainer | None) -> None:
        self.survey = Survey(spec)
        self.episodes: list[Episode] = []
        self.samples: list[list[np.ndarray]] = []
        self.teams = set[int]()
        self._tracker = EpisodeTracker()
        self._trainer = trainer
        self._rows: dict[int, list[dict[str, np.ndarray]]] = defaultdict(list)  # by episode number
        self._rng = np.random.default_rng(0)

    def add(self, block: Block) -> None:
        if ended := self._tracker.add_block(block):
            for number, total, last in zip(ended.number.tolist(), ended.total.tolist(), ended.last_reward, strict=True):
                rows = self._rows.pop(number)
                columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
                values = values_of(self._trainer, columns) if self._trainer else None
                rewards = np.append(columns["reward"][1:], last)
                self.episodes.append(
                    Episode(number + 1, total, columns["vectors"], columns["actions"], rewards, values)
                )
        if not (block.steps and block.decisions):
            return
        steps = block.steps[block.steps.endings :]
        self.survey.add(steps, None)
        self.teams.update(steps.team.tolist())
        vectors = np.hstack([np.zeros((len(steps), 0), np.float32), *(x for x in steps.observations if x.ndim == 2)])
        columns = {"vectors": vectors, "actions": np.hstack(block.decisions.env_action)}
        columns["reward"] = steps.reward + steps.group_reward
        if self._trainer:
            columns |= block.decisions.action._asdict() | {f"obs_{n}": x for n, x in enumerate(steps.observations)}
        for index, number in enumerate(self._tracker.numbers(steps.agent)):
            self._rows[number].append({name: each[index].copy() for name, each in columns.items()})
            is_full = len(self.samples) == SAMPLES  # once the list is full, reservoir sampling replaces entries
            place = int(self._rng.integers(self.survey.steps)) if is_full else len(self.samples)
            if place < SAMPLES:
                self.samples[place : place + 1] = [[each[index].copy() for each in steps.observations]]


def explain(run: TrainedRun, config: Config, episodes: int, deterministic: bool | None) -> dict[str, Explanation]:
    """Return each behavior's explanation. Each input is hidden for at least `episodes` episodes."""
    found = {}
    with run.playback(config, None, deterministic) as playback:
        for name, recorder in _record(run, config, playback, 2 * episodes).items():
            spec = recorder.survey.spec
            samples = [np.stack(each) for each in zip(*recorder.samples, strict=True)]
            with progress_bar(f"Hiding the inputs of {name}") as show:
                ablation = Ablation(playback, name, samples, sorted(recorder.teams), episodes)
                sensors, inputs = ablation.losses(recorder.survey.sensors, show)
            worst = sorted(recorder.episodes, key=lambda each: each.reward)[:WORST_EPISODES]
            terms = {key: mean for key, mean in ablation.score.measures.items() if "reward" in key.lower()}
            actions = action_use(spec, [each.actions for each in recorder.episodes])
            found[name] = Explanation(
                spec, ablation.score, ablation.blind_score, sensors, inputs, worst, terms, actions
            )
    return found


def replay(run: TrainedRun, config: Config, number: int, deterministic: bool | None) -> dict[str, Episode]:
    """Play from the config's seed until the episode `number` has ended, and return it for each behavior."""
    if not can_start_envs(config.env_settings):
        log.warning("A game that you start yourself repeats an episode only if it takes all its seeds from rltrain.")
    with run.playback(config, None, deterministic) as playback:
        recorders = _record(run, config, playback, number)
    found = {name: each for name, own in recorders.items() for each in own.episodes if each.number == number}
    if not found:
        raise UserError(f"Episode {number} was cut short, so it cannot be shown. Choose another.")
    return found


def _record(run: TrainedRun, config: Config, playback: Playback, episodes: int) -> dict[str, _Recorder]:
    recorders: dict[str, _Recorder] = {}

    def watch(rollout: Rollout) -> None:
        for block in rollout.blocks:
            if (name := block.behavior) not in recorders:
                spec = playback.spec_of(name, playback.policies[name].policy)
                recorders[name] = _Recorder(spec, trainer_with_critic(run.models.get(name), config))
            recorders[name].add(block)

    playback.watch = watch
    with progress_bar("Playing") as show:
        played = evaluate(playback, episodes, show)
    playback.watch = None
    for recorder in recorders.values():
        recorder.survey.flush()
    return {name: recorders[name] for name in played}


def action_use(spec: BehaviorSpec, episodes: list[np.ndarray]) -> list[dict[str, Any]]:
    """Return each action's statistics and warnings. Each episode is [steps, continuous + branches]."""
    values = np.concatenate(episodes)
    changes = np.abs(np.concatenate([np.diff(each, axis=0) for each in episodes]))
    pairs = max(len(changes), 1)
    found: list[dict[str, Any]] = []
    for index in range(spec.actions.continuous):
        sizes = np.abs(values[:, index])
        at_limit = float((sizes >= LIMIT).mean())
        change = float(changes[:, index].sum() / pairs)
        checks = {"saturates": at_limit > MOST_AT_LIMIT, "jitters": change > MOST_CHANGE}
        checks["is never used"] = sizes.max() < LEAST_SIZE
        findings = [text for text, holds in checks.items() if holds]
        found.append({"action": f"continuous {index}", "at_limit": at_limit, "change": change, "findings": findings})
    for branch, size in enumerate(spec.actions.branches):
        column = spec.actions.continuous + branch
        shares = (np.bincount(values[:, column].astype(np.int64), minlength=size) / len(values)).tolist()
        change = float(np.count_nonzero(changes[:, column]) / pairs)
        findings = ["jitters"] * (change > MOST_CHANGE)
        if unused := [str(choice) for choice, share in enumerate(shares) if share < LEAST_SHARE]:
            findings.append(f"never or hardly ever takes choice {', '.join(unused)}")
        found.append({"action": f"branch {branch}", "shares": shares, "change": change, "findings": findings})
    return found
