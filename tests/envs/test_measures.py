"""The env's own numbers reach summaries and evaluations, and one of them can be the score."""

import json
import logging

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo.utils import parallel_to_aec

import lever
import rltrain
from helpers import RUN, saved, scalars, small, write_config
from playing import play, pool
from rltrain import Score
from rltrain.config.loading import behavior_from_dict
from rltrain.envs import measures
from rltrain.envs.measures import measures_in, measures_of_copy
from rltrain.play.episodes import MAX_NAMES, Names
from rltrain.run.scores import Scores
from rltrain_mocks import ToyTask
from toy_envs import Squad


class Valley(gymnasium.Env):
    """Episodes take five steps. The reward only rises, and `cost` is lowest at step 300."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    total = 0

    def reset(self, seed=None, options=None):
        return np.float32([0]), {"cost": -1}

    def step(self, action):
        self.total += 1
        is_last = self.total % 5 == 0
        info = {"cost": abs(self.total - 300) if is_last else -1, "is_success": self.total % 10 == 0, "note": "text"}
        return np.float32([0]), self.total / 100, is_last, False, info


class Race(Valley):
    """Copies take turns to be quick winners and slow losers, who run out of time and say nothing."""

    def reset(self, seed=None, options=None):
        self.wins = self.wins if seed is None else seed % 2 == 0
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0]), 0.0, self.wins, self.time == 9, {"is_success": True} if self.wins else {}


class Recorder(ToyTask):
    """Records as Unity does: `Scene/Cost` is lowest at tick 30."""

    ticks = 0

    def step(self, actions):
        self.ticks += 1
        tick = super().step(actions)
        tick.stats += [("Scene/Cost", abs(self.ticks - 30), "mean"), ("Scene/Tick", self.ticks, "latest")]
        tick.stats += [("Scene/Bumps", 2, "sum")] * next(iter(tick.steps.values())).endings
        return tick


gymnasium.register("Valley-v0", Valley)
VALLEY = ("--env", "gym:Valley-v0")
BY_COST = {"score_by": "cost", "lower_is_better": True}


def train(env=Valley, overrides=None, **settings):
    behavior = small(**{"max_steps": 500, "score_episodes": 4, "checkpoint_interval": 100} | settings)
    return rltrain.train({"behaviors": {"Toy": behavior}}, env, overrides=overrides)


def scores_by(**settings):
    return Scores(behavior_from_dict(small(score_episodes=2, **settings), "test"))


def test_only_plain_numbers_are_measures():
    loop = {"depth": 1}
    loop["again"] = loop
    numbers = {"int": 2, "flag": np.True_, "half": np.float32(0.5), "boxed": np.array([[3]]), "outer": {"inner": 4}}
    others = {"text": "1", "none": None, "array": np.zeros(9), "list": [1], "nan": np.nan, "huge": 10**400}
    keys = {5: 1, "": 1, "_private": 1, "x" * 101: 1, "line\nbreak": 1, "action_mask": 1}
    found = measures_in(numbers | others | keys | {"loop": loop, "complex": np.complex64(1)})
    nested = {"outer/inner": 4, "loop/depth": 1, "loop/again/depth": 1}
    assert found == {"int": 2, "flag": 1, "half": 0.5, "boxed": 3} | nested


def test_a_huge_info_is_cut_off_but_keeps_its_success():
    found = measures_in({str(number): number for number in range(10**5)} | {"is_success": True})
    assert len(found) == measures.MAX_ENTRIES + 1
    assert next(iter(found)) == "is_success"


def test_a_copy_has_only_the_entries_that_it_gave():
    info = {"a": np.array([1, 2]), "_a": np.array([True, False]), "b": np.array([3, 4]), "shared": 5, "short": [6]}
    assert measures_of_copy(info, 0) == {"a": 1, "b": 3, "short": 6}
    assert measures_of_copy(info, 1) == {"b": 4}
    assert measures_of_copy([{"a": 1}, {"a": 2}], 1) == {"a": 2}


def test_ever_new_names_are_bounded_and_leave_room_for_the_chosen_one(caplog):
    names = Names("cost")
    assert len(names.by_name({f"level {number}": 1} for number in range(2 * MAX_NAMES))) == MAX_NAMES
    assert names.by_name([{"cost": 2, "other": 3}]) == {"cost": [2]}
    assert len(caplog.records) == 1


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_ending_has_the_numbers_of_its_last_step(mode, is_wrapped):
    source = SyncVectorEnv([Valley], autoreset_mode=mode) if mode else Valley
    with pool(gymnasium.vector.VectorWrapper(source) if mode and is_wrapped else source) as envs:
        ticks = [tick.steps["Agent"] for tick in play(envs, 6)]
    assert [steps.measures for steps in ticks[:5]] == [None] * 5
    assert ticks[5].measures[0] == {"is_success": 0, "cost": 295}


def test_other_steps_read_no_measures():
    class Unreadable(dict):
        def __iter__(self):
            pytest.fail("It read the info of a step that ends no episode.")

    class Untouched(Valley):
        def step(self, action):
            *results, info = super().step(action)
            return *results, Unreadable(info)

    with pool(Untouched) as envs:
        assert len(list(play(envs, 4))) == 4


class Reporting(Squad):
    render_mode = None

    def step(self, actions):
        *results, infos = super().step(actions)
        return *results, {name: infos[name] | {"number": self.possible_agents.index(name)} for name in actions}


@pytest.mark.parametrize("make", [Reporting, lambda: parallel_to_aec(Reporting())], ids=["parallel", "turns"])
def test_each_pettingzoo_agent_has_its_own(make):
    with pool(make) as envs:
        reports = [steps for tick in play(envs, 30) for steps in tick.steps.values() if steps.endings]
    numbers = {each["number"] for steps in reports for each in steps.measures[: steps.endings]}
    assert numbers == set(range(len(Reporting().possible_agents)))


def test_measures_reach_tensorboard_and_eval(cli):
    top = {"evaluation": {"every_steps": 100, "episodes": 2}}
    assert "is_success 0.5" in cli(write_config(top=top, max_steps=100), *VALLEY).out
    curves = scalars(RUN / "Toy")
    assert curves["Info/is_success"] == [(100, 0.5)]
    assert curves["Info/cost"] == [(100, 247.5)]
    assert curves["Evaluation/cost"] == [(100, 292.5)]
    expected = {"is_success": 0.5, "cost": 292.5}
    assert cli("eval", RUN, "--episodes", 2).out.splitlines()[1:] == ["  is_success: 0.5", "  cost: 292.5"]
    assert json.loads(cli("eval", RUN, "--episodes", 2, "--json").out)["Toy"]["measures"] == expected
    assert rltrain.evaluate(RUN, episodes=2)["Toy"].measures == expected
    raced = rltrain.evaluate(RUN, Race, episodes=4, overrides={"env_settings.num_envs": 4})["Toy"]
    assert raced.measures == {"is_success": 0.5}  # of the first four to begin; the first four to end all win


def test_a_score_is_made_and_hashed_as_before():
    assert len({Score(1, 2, 3, 4), Score(1, 2, 3, 4)}) == 1


def test_the_lowest_cost_is_the_best_model_and_another_measure_starts_over(caplog, monkeypatch):
    lever.script_weights(monkeypatch, lambda step: 0.999 if 100 < step <= 200 else 0.001)
    periodic = {"evaluation.every_steps": 100}
    lever.train(overrides=periodic, max_steps=300, **BY_COST)
    assert scalars(RUN / "Toy")["Evaluation/cost"] == [(100, 2), (200, 0), (300, 2)]
    assert saved(which="best").step == 200
    assert saved(which="best").run["scores"]["best"] == 0

    resume = periodic | {"checkpoint_settings.resume": True}
    lever.train(overrides=resume, max_steps=400, **BY_COST)
    assert saved(which="best").step == 200
    with caplog.at_level(logging.INFO):
        lever.train(overrides=resume, max_steps=500, score_by="cost")
    assert saved(which="best").step == 500
    assert saved(which="best").run["scores"]["best"] == 2
    assert "measured in another way" in caplog.text


@pytest.mark.parametrize(("rule", "step"), [({"score": 110}, 200), ({"steps_without_improvement": 100}, 400)])
def test_stop_rules_go_by_the_measure(rule, step):
    train(stop=rule, **BY_COST)
    assert saved().step == step


@pytest.mark.parametrize("steps", [20, 100])
def test_a_name_that_never_comes_gets_those_that_do(steps, caplog):
    train(score_by="costs", max_steps=steps)
    [warning] = [each.getMessage() for each in caplog.records if "scored by" in each.getMessage()]
    assert "'costs', which the env has not given" in warning
    assert "It has given: cost, is_success." in warning
    assert not (RUN / "Toy/best.pt").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"lower_is_better": True}, "Name one in score_by"),
        ({"score_by": "cost", "stop": {"reward": 1}}, "Use stop.score"),
        ({"stop": {"reward": 1, "score": 1}}, "Keep only one"),
    ],
)
def test_an_unclear_score_is_refused(settings, words):
    with pytest.raises(rltrain.UserError, match=words):
        scores_by(**settings)


def test_recorded_stats_decide_the_best_model_and_reach_an_evaluation():
    def make():
        return Recorder("discrete", rltrain.EnvContext(), agents=10)

    train(make, score_by="Scene/Cost", lower_is_better=True, max_steps=600)
    assert saved(which="best").run["result"]["name"] == "Scene/Cost"
    assert 30 <= saved(which="best").run["result"]["score"] <= 35  # of the ticks that follow training's 60
    found = rltrain.evaluate(RUN, make, episodes=30)["Toy"].measures
    assert found == {"Scene/Bumps": 2, "Scene/Cost": 28, "Scene/Tick": 3}


def test_a_sum_counts_by_the_episode_over_whole_rollouts_and_is_zero_when_nothing_is_added():
    settings = {"score_by": "Bumps", "lower_is_better": True, "stop": {"score": 3}}
    scores = scores_by(**settings)
    scores.add_stats([("Bumps", 12, "sum"), ("Other", 99, "sum")])
    scores.add(np.zeros(2))
    scores.track_training(1)
    assert scores.state_dict()["values"] == []  # the rollout may hold more episodes
    scores.add(np.zeros(2))
    scores.add_stats([])
    scores.track_training(2)
    assert scores.reason_to_stop(2, True) == "its Bumps of 3 has reached 3"

    resumed = scores_by(**settings)
    resumed.load_state_dict(scores.state_dict(), step=2)
    resumed.add(np.zeros(2))
    resumed.add_stats([])
    resumed.track_training(3)
    assert resumed.reason_to_stop(3, True) == "its Bumps of 0 has reached 3"
    assert resumed.result_of(Score(1, 0, 0, 5)).score == 0


@pytest.mark.parametrize("other", [{}, {"score_by": "cost"}, {"score_by": "time", "lower_is_better": True}])
def test_unlike_scores_are_not_compared(other):
    stored = scores_by(**other)
    assert stored.is_alike(stored.state_dict())
    assert not scores_by(**BY_COST).is_alike(stored.state_dict())


def test_checkpoints_are_ranked_by_the_measure(cli, mocker):
    cli(write_config(checkpoint_interval=100, **BY_COST), *VALLEY)
    played = [{"Toy": Score(reward, 0, 0, 1, {"cost": cost})} for reward, cost in [(3, 5), (2, 4), (1, 6)]]
    mocker.patch("rltrain.tools.ranking.evaluate", side_effect=played)
    header, *lines = cli("eval", RUN, "--checkpoint", "all").out.splitlines()[1:]
    assert header.split()[-1] == "cost"
    assert [line.split()[-1] for line in lines] == ["4", "5", "6"]
