"""Whole runs on several ranks, which are threads here."""

import contextlib
import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rltrain
from helpers import RUN, saved, scalars, small
from recordings import recording, write
from rltrain import Adam, Tick
from rltrain.algorithms.base.state import trainer_state
from rltrain.algorithms.ppo import PPO
from rltrain.algorithms.reinforce import Reinforce
from rltrain.algorithms.sac import SAC
from rltrain.networks.normalizer import RunningMoments
from rltrain.run.hooks.self_play import SelfPlay
from rltrain.run.ranks import loop, replica
from rltrain.run.ranks.reports import Moments
from rltrain.transfer import handover
from rltrain.transfer.handover import Stage
from rltrain_mocks import MockEnv, ToyTask, mock_spec
from thread_ranks import on_ranks

pytestmark = pytest.mark.slow

SPEC = mock_spec("hybrid", [(3,)])
REPLAY = {"buffer_size": 1000, "steps_per_update": 20, "buffer_init_steps": 100}


class Empty(MockEnv):
    """A scene in which no agent ever appears."""

    def __init__(self):
        super().__init__({})

    def step(self, actions):
        return Tick()


def uneven_times(seed, rank):
    """Seconds on a busy machine: a tick takes about a millisecond, and one in a hundred stalls."""
    rng = np.random.default_rng([seed, rank])
    return itertools.accumulate(rng.exponential(0.001 if rng.random() < 0.99 else 0.05) for _ in itertools.count())


@pytest.fixture
def train(mocker):
    """Runs a rank on each of the envs, and returns their loops. Rounds go by a seeded clock."""
    here = threading.local()
    mocker.patch("rltrain.workers.process_group.are_launched", lambda: hasattr(here, "rank"))
    mocker.patch("rltrain.workers.process_group.joined", lambda: contextlib.nullcontext(here.rank))
    mocker.patch.object(loop, "LONGEST_ROUND", 0.05)
    mocker.patch.object(loop, "time", SimpleNamespace(perf_counter=lambda: next(here.times)))
    runs = mocker.spy(loop.RankOrchestrator, "run")

    def run(envs, top=None, resume=False, clock_seed=0, **settings):
        config = {"default_settings": small(**settings), "checkpoint_settings": {"resume": resume}} | (top or {})
        config |= {"env_settings": {"seed": 1}, "torch_settings": {"compile": "false"}}

        def join(rank):
            here.rank = rank
            here.times = uneven_times(clock_seed, rank.index)
            rltrain.train(config, envs[rank.index])

        runs.reset_mock()
        on_ranks(len(envs), join)
        return sorted((call.args[0] for call in runs.call_args_list), key=lambda each: each._ranks.index)

    return run


def mock_envs(*agents, **options):
    return [MockEnv({"Toy": SPEC}, count, seed=seed, **options) for seed, count in enumerate(agents)]


def trainers(loops, name="Toy"):
    return [each._learner.behaviors[name].trainer for each in loops]


def assert_identical(learners):
    for other in learners[1:]:
        torch.testing.assert_close(trainer_state(other), trainer_state(learners[0]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"hyperparameters": {"learning_rate_schedule": "adaptive", "objective": "kl_penalty"}},
        {"reward_signals": {"extrinsic": {"normalize": True}, "rnd": {}, "curiosity": {}}},
        {"trainer_type": "poca", "network_settings": {"memory": {"sequence_length": 4, "memory_size": 8}}},
        {"trainer_type": "a2c"},
        {"trainer_type": "a2s"},
        {"trainer_type": "reinforce"},
        {"trainer_type": "sac", "hyperparameters": REPLAY | {"prioritized_replay": True}},
        {"trainer_type": "nsac", "hyperparameters": REPLAY | {"max_updates_per_step": 2}},
    ],
    ids=lambda settings: settings.get("trainer_type", "ppo"),
)
def test_uneven_ranks_end_with_identical_trainers(train, settings):
    network = {"normalize": True} | settings.get("network_settings", {})
    envs = mock_envs(2, 7, grouped=settings.get("trainer_type") == "poca")
    learners = trainers(train(envs, time_horizon=8, **settings | {"network_settings": network}))
    assert_identical(learners)
    assert learners[0].optimizer.state["counts"][0] > 0
    torch.testing.assert_close(saved().trainer, trainer_state(learners[1]), rtol=0, atol=0)


def test_buffer_and_batch_sizes_are_those_of_the_whole_run(train, mocker):
    minimize = mocker.spy(Adam, "minimize")
    settings = {"hyperparameters": {"buffer_size": 256, "batch_size": 64, "num_epoch": 2}, "max_steps": 1200}
    learners = trainers(train([ToyTask(agents=4), ToyTask(agents=4)], **settings))
    assert learners[0].updates == 4
    assert learners[0].optimizer.state["counts"][0] == 4 * 2 * 256 // 64
    assert sum(len(call.args[2]) for call in minimize.call_args_list) == 4 * 2 * 256
    assert 1200 <= learners[0].steps <= 1208
    assert [step for step, _ in scalars(RUN / "Toy")["Environment/Episode Length"]] == list(range(100, 1300, 100))


@pytest.mark.parametrize("clock_seed", range(5))
@pytest.mark.parametrize("agents", [(4, 4), (1, 7), (2, 2, 4)])
def test_whatever_the_clock_a_round_overshoots_by_one_tick_at_most(train, mocker, agents, clock_seed):
    steps_at_updates = set()
    update = PPO.update
    mocker.patch.object(PPO, "update", lambda self: steps_at_updates.add(self.steps) or update(self))
    settings = {"hyperparameters": {"buffer_size": 150, "num_epoch": 1}, "max_steps": 400, "summary_freq": 1000}
    learner, *_ = trainers(train([ToyTask(agents=count) for count in agents], clock_seed=clock_seed, **settings))
    assert len(steps_at_updates) == 2
    assert np.diff([0, *sorted(steps_at_updates)]).max() <= 151 + sum(agents)
    assert 400 <= learner.steps <= 400 + sum(agents)


def test_ranks_learn_the_toy_task_from_the_steps_of_all(train):
    settings = {"hyperparameters": {"buffer_size": 256, "batch_size": 64, "learning_rate": 0.01}, "max_steps": 3000}
    train([ToyTask(), ToyTask()], **settings)
    assert scalars(RUN / "Toy")["Environment/Cumulative Reward"][-1][1] > 0.8


@pytest.mark.parametrize("settings", [{}, {"trainer_type": "sac", "hyperparameters": REPLAY}])
def test_a_rank_without_agents_follows_the_others_and_writes_for_them(train, settings):
    learners = trainers(train([Empty(), *mock_envs(6)], time_horizon=8, **settings))
    assert_identical(learners)
    assert learners[0].buffer.size == 0
    assert saved().trainer["optimizer"]["counts"][0] > 0
    assert {"Losses/Policy Loss", "Environment/Cumulative Reward"} <= scalars(RUN / "Toy").keys()


def test_the_update_ratio_counts_the_steps_of_all_ranks(train, mocker):
    steps_at_updates = set()
    update = SAC.update
    mocker.patch.object(SAC, "update", lambda self: steps_at_updates.add(self.steps) or update(self))
    first, _ = trainers(train(mock_envs(3, 5), trainer_type="sac", hyperparameters=REPLAY, max_steps=600))
    warm, last = min(steps_at_updates), max(steps_at_updates)  # rounds go by the clock, so these vary
    assert 100 <= warm < 250
    assert last > 450
    assert first.updates == 1 + (last - warm) // 20


def test_replay_is_dealt_out_anew_to_any_number_of_ranks(train):
    settings = {"trainer_type": "sac", "hyperparameters": REPLAY | {"save_replay_buffer": True}}
    two = trainers(train(mock_envs(3, 5), **settings))
    assert [each.buffer.capacity for each in two] == [500, 500]
    before = set().union(*map(transitions, two))

    three = trainers(train(mock_envs(4, 4, 4), resume=True, max_steps=two[0].steps + 1, **settings))
    assert_identical(three)
    assert [each.buffer.capacity for each in three] == [334] * 3
    after = set().union(*map(transitions, three))
    assert len(before - after) <= 2 * 5  # those that led from one rank's part into the next

    config = {"default_settings": small(max_steps=three[0].steps + 100, **settings)}
    rltrain.train(config | {"checkpoint_settings": {"resume": True}}, *mock_envs(4))
    assert saved().trainer["updates"] > three[0].updates


def transitions(trainer):
    buffer = trainer.buffer
    rows = np.flatnonzero(buffer["next"][: buffer.size] >= 0)
    return set(zip(buffer["obs_0"][rows, 0], buffer["obs_0"][buffer["next"][rows], 0], strict=True))


def test_lessons_opponents_and_ratings_agree_on_all_ranks(train):
    done = {"measure": "reward", "behavior": "Toy", "threshold": -100, "min_lesson_length": 20}
    lessons = [{"name": "first", "value": 1, "completion_criteria": done}, {"name": "second", "value": 2}]
    top = {"environment_parameters": {"level": {"curriculum": lessons}}}
    play = {"save_steps": 60, "swap_steps": 40, "team_change": 120}
    loops = train(mock_envs(4, 8, teams=2), top, self_play=play, time_horizon=8, max_steps=400)
    first, second = (next(hook for hook in each._hooks if isinstance(hook, SelfPlay)).pools["Toy"] for each in loops)
    assert first.elo != 1200
    assert second.elo == first.elo
    torch.testing.assert_close(second.opponent.policy.state_dict(), first.opponent.policy.state_dict(), rtol=0, atol=0)
    assert loops[1].task.version == loops[0].task.version
    assert loops[1].task.parameters == loops[0].task.parameters
    assert saved().run["lessons"] == {"level": 1}
    assert saved().run["self_play"]["team_changes"] >= 2


def test_auto_chooses_for_the_agents_of_all_ranks(train, mocker):
    mocker.patch.dict("helpers.SMALL", {"max_steps": 330}, clear=True)
    learners = trainers(train([ToyTask(agents=20), ToyTask(agents=30)], trainer_type="auto"))
    assert_identical(learners)
    assert learners[0].settings.steps_per_update == 6  # for 50 agents, at 8 updates a tick


def test_ranks_clone_demonstrations_and_hand_an_agent_over(train):
    spec = ToyTask("continuous").specs["Toy"]
    demo = write("demos/toy.demo", recording(spec, status=[0] * 99 + [1]))
    config = {"behaviors": {"Toy": small(trainer_type="bc", hyperparameters={"demo_path": demo})}}
    cloned = trainers(train([None, None], config, trainer_type="bc", hyperparameters={"demo_path": demo}))
    assert_identical(cloned)
    assert cloned[0].steps == 32 * cloned[0].updates

    top = {"checkpoint_settings": {"run_id": "heir", "initialize_from": "ppo"}}
    loops = train([ToyTask("continuous"), ToyTask("continuous")], top, trainer_type="nsac", hyperparameters=REPLAY)
    assert_identical(trainers(loops))
    assert "Losses/Distillation Loss" in scalars(RUN.parent / "heir/Toy")


def test_a_handover_moves_on_though_the_first_rank_has_no_agents(train, mocker):
    mocker.patch.multiple(handover, TEACHER_UPDATES=2, TEACHER_STEPS=0)
    rltrain.train({"default_settings": small(max_steps=1)}, *mock_envs(4))
    top = {"checkpoint_settings": {"run_id": "heir", "initialize_from": "ppo"}}
    loops = train([Empty(), *mock_envs(6)], top, trainer_type="nsac", hyperparameters=REPLAY)
    first, second = (each._learner.behaviors["Toy"].handover.state_dict() for each in loops)
    assert first["stage"] == Stage.STUDENT_IS_GUIDED
    assert first["guidance"] == second["guidance"]


def test_running_statistics_come_from_the_rank_with_the_most_steps(train, mocker):
    adopt = mocker.spy(replica, "load_learned_state")
    learners = trainers(train(mock_envs(1, 40), time_horizon=2))
    assert {call.args[0] for call in adopt.call_args_list} == {learners[0]}


@pytest.mark.parametrize("wrap", [lambda each: each, lambda each: [each], lambda each: {"actor": each}])
def test_an_optimizer_is_averaged_wherever_the_trainer_keeps_it(train, mocker, wrap):
    own = {}

    def build(self):
        own[self] = Adam(self.policy.parameters(), 0.01)
        self._kept = wrap(own[self])

    mocker.patch.object(Reinforce, "build", build)
    mocker.patch.object(Reinforce, "learn", lambda self, batch: own[self].minimize(self.loss, batch))
    first, second = (own[each] for each in trainers(train(mock_envs(4, 4), trainer_type="reinforce")))
    assert first.state["counts"][0] > 0
    torch.testing.assert_close(first.state, second.state, rtol=0, atol=0)


def test_an_optimizer_from_torch_gets_one_warning(train, mocker, caplog):
    def build(self):
        self.plain = torch.optim.SGD(self.policy.parameters(), 0.1)

    mocker.patch.object(Reinforce, "build", build)
    train(mock_envs(4, 4), trainer_type="reinforce", max_steps=1)
    assert caplog.text.count("['plain'] from torch.optim") == 1


def test_a_stop_rule_on_the_first_rank_ends_all(train):
    learners = trainers(train([ToyTask(), ToyTask()], max_steps=10**9, stop={"reward": -1}, score_episodes=20))
    assert_identical(learners)
    assert saved().step == learners[1].steps


def test_ranks_that_start_from_different_weights_are_refused(train, mocker):
    mocker.patch("rltrain.algorithms.base.factory.seed_of", side_effect=itertools.count())
    with pytest.raises(rltrain.UserError, match="Rank 1 has other weights"):
        train(mock_envs(4, 4))


def test_merged_moments_are_those_of_all_samples():
    def after(*parts):
        running = RunningMoments(2)
        for part in parts:
            running.update(part)
        return Moments.of(running)

    shared, *own = (torch.randn(count, 2) * count + 1000 for count in (50, 7, 300, 20))
    merged = after(shared).merged([after(shared, each) for each in own])
    expected = after(shared, *own)
    assert merged.samples == expected.samples
    assert merged.mean == pytest.approx(expected.mean, rel=1e-6)
    assert merged.variance == pytest.approx(expected.variance, rel=1e-5)
