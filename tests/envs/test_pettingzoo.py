"""The PettingZoo adapter."""

import pytest

import rltrain
from helpers import RUN, saved, scalars, small
from playing import play, pool, rows
from rltrain import Status, UserError
from rltrain.config.parameters import Constant
from toy_envs import Squad


def test_pettingzoo_agents_map_to_behaviors_teams_and_groups():
    env = Squad()
    roles = {"guard_1": {"team": 1, "group": 2, "reward": "group"}, "scout*": {"behavior": "Spy"}}
    with pool(lambda: env, agents=roles) as envs:
        envs.set_parameters({"fog": Constant(2)})
        ticks = list(play(envs, 4))
    assert rows(ticks, "Spy") == [(0, 0, 0), (1, 1, Status.TERMINATED), (0, 0, 0)]
    guards = ticks[1].steps["guard"]
    assert guards.team.tolist() == [0, 1]
    assert guards.group.tolist() == [0, 2]
    assert guards.reward.tolist() == [1, 0]
    assert guards.group_reward.tolist() == [0, 2]
    assert ticks[3].steps["guard"].status.tolist() == [1, 1, 0, 0]
    assert env.options == [{"fog": 2}] * 2


def test_pettingzoo_refuses_a_pattern_that_matches_nobody_and_unlike_agents_in_one_behavior():
    with pytest.raises(UserError, match="matches none"):
        pool(Squad, agents={"gaurd*": {}})
    with pytest.raises(UserError, match="unlike the rest"), pool(Squad, agents={"*": {"behavior": "All"}}) as envs:
        envs.reset()


@pytest.mark.parametrize("game", ["pettingzoo.classic.tictactoe_v3", "classic/tictactoe-v3"])
@pytest.mark.parametrize(("limit", "length", "last"), [(99, 7, [(-1, 1), (1, 1)]), (3, 3, [(0, 2), (0, 2)])])
def test_turn_based_games_pay_both_players_at_the_end(game, limit, length, last):
    with pool(f"pettingzoo:{game}") as envs:
        envs.set_parameters({"max_episode_steps": Constant(limit)})
        ticks = list(play(envs, length + 1))  # both always take the first free square, so the first player wins
    assert [int(tick.steps["player"].mask.sum()) for tick in ticks[:length]] == list(range(9, 9 - length, -1))
    assert sorted(row[1:] for row in rows(ticks[-1:], "player")[:2]) == last


def test_two_pettingzoo_behaviors_train_at_once_with_different_trainers():
    behaviors = {"scout": small(max_steps=100), "guard": small(trainer_type="poca")}
    rltrain.train({"behaviors": behaviors, "env_settings": {"num_envs": 2, "agents": {"guard*": {"group": 1}}}}, Squad)
    assert {value for _, value in scalars(RUN / "guard")["Environment/Episode Length"]} == {3}
    assert all(saved(name).trainer["updates"] for name in behaviors)
