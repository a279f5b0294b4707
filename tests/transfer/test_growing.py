"""A grown policy computes what the old one did."""

import functools
import logging
import runpy

import attrs
import pytest
import torch
from changed_games import ACTION_CHANGES, CHANGES, Change, camera, entities, goal, rays, same, vector

from helpers import ROOT, fill, small
from recordings import recording
from rltrain import ActionSpec, BehaviorSpec, Deterministic, Policy, UserError, linear, registry
from rltrain.algorithms.base.state import trainer_state
from rltrain.algorithms.ppo import PPO
from rltrain.config.loading import behavior_from_dict
from rltrain.config.settings import InitChange
from rltrain.demos.demonstrations import Demonstrations
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.loader import warm_start
from rltrain.transfer.growing import Misfit
from rltrain.transfer.matching import NEW, match

TRAINERS = ["ppo", "poca", "a2c", "a3c", "a2s", "reinforce", "bc", "sac", "nsac", "ddpg", "d4pg", "dqn"]
AGENTS = 8
DQN = runpy.run_path(ROOT / "plugins/rltrain-dqn/rltrain_dqn.py")["DQN"]


@pytest.fixture(autouse=True)
def with_the_example_plugin(monkeypatch):
    load = registry.load
    monkeypatch.setattr(registry, "load", lambda kind, name: DQN if name == "dqn" else load(kind, name))


def config_of(kind, network=None, **settings):
    network = {"normalize": True, "num_layers": 2} | (network or {})
    if kind == "bc":
        settings["hyperparameters"] = {"demo_path": "shown.demo"}
    return behavior_from_dict(small(trainer_type=kind, network_settings=network, **settings), "test")


def built(spec, config):
    shown = {path: Demonstrations([recording(spec)], spec) for path in config.demo_paths}
    return registry.load("trainers", config.trainer_type)(spec, config, demonstrations=shown)


def trained(spec, config):
    """With weights and a normalizer that are like no new trainer's."""
    trainer = fill(built(spec, config), ticks=3)
    with torch.no_grad():
        for parameter in trainer.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    if whitening := getattr(trainer.policy.body, "whitening", None):
        size = len(whitening.matrix)
        whitening.update(2 * torch.randn(64, size) + torch.randn(64, 1))
    return trainer


def grown(kind, change, actions=None, new_actions=None):
    config = config_of(kind, change.network)
    trainer_class = registry.load("trainers", config.trainer_type)
    actions = (
        actions
        or {"continuous": ActionSpec(2), "discrete": ActionSpec(0, (3, 2)), "hybrid": ActionSpec(2, (3, 2))}[
            trainer_class.action_kinds[-1]
        ]
    )
    old = trained(BehaviorSpec(tuple(change.old), actions), config)
    new_config = config_of(kind, change.network | change.widened, init_map=change.init_map)
    saved = Checkpoint("Toy", 0, old.spec, attrs.asdict(config), trainer_state(old), {})
    spec = BehaviorSpec(tuple(change.new), new_actions or actions)
    return old, warm_start(saved, functools.partial(built, config=new_config), spec, new_config).trainer


def observations(old, new, places):
    """New values are random. Dropped ones are at their mean, or 0."""
    after = [torch.rand(AGENTS, *sensor.shape) for sensor in new.spec.observations]
    before = [torch.zeros(AGENTS, *sensor.shape) for sensor in old.spec.observations]
    for index, moments in old.body.normalizer.moments.items():
        before[int(index)] += moments.mean
    for values, sensor, place in zip(before, old.spec.observations, places, strict=True):
        axis = 2 if sensor.kind == "entities" else 1
        for was, now in enumerate(place[1] if place else ()):
            if now is not None:
                values.select(axis, was).copy_(after[place[0]].select(axis, now))
    return before, after


@torch.no_grad()
def answers(old, new, places):
    """Of both policies, for three decisions in a row."""
    memories = [torch.zeros(AGENTS, 1, each.body.memory_size) for each in (old, new)]
    for _ in range(3):
        pair = []
        for index, (policy, seen) in enumerate(zip((old, new), observations(old, new, places), strict=True)):
            mask = torch.ones(AGENTS, sum(policy.spec.actions.branches))
            answer, memories[index] = policy.step(seen, mask, memories[index])
            pair.append(answer)
        yield pair


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def kept(places):
    return [was for was, now in enumerate(places) if now is not None], [now for now in places if now is not None]


@pytest.mark.parametrize("case", CHANGES)
@pytest.mark.parametrize("kind", TRAINERS)
def test_the_outputs_stay_when_sensors_or_widths_change(kind, case):
    old, new = grown(kind, CHANGES[case])
    for before, after in answers(old.policy, new.policy, CHANGES[case].places):
        assert_equal(after.mode(), before.mode())
        assert_equal([each.logits for each in after.branches], [each.logits for each in before.branches])
        if before.continuous:
            assert_equal(after.continuous.mean, before.continuous.mean)
            assert_equal(after.continuous.log_std, before.continuous.log_std)


def takes(kind, change):
    kinds = (DQN if kind == "dqn" else registry.load("trainers", kind)).action_kinds
    return change.old.kind in kinds and change.new.kind in kinds


@pytest.mark.parametrize(
    ("kind", "case"),
    [(kind, case) for kind in TRAINERS for case in ACTION_CHANGES if takes(kind, ACTION_CHANGES[case])],
)
def test_the_outputs_stay_when_actions_change(kind, case):
    actions = ACTION_CHANGES[case]
    change = Change([vector(3)], [vector(4)], [same(0, 3)], init_map=actions.init_map)
    old, new = grown(kind, change, actions.old, actions.new)
    for before, after in answers(old.policy, new.policy, change.places):
        was, now = kept(actions.continuous)
        if was:
            assert_equal(after.continuous.mean[:, now], before.continuous.mean[:, was])
        for index in set(range(actions.new.continuous)) - set(now):
            assert not after.continuous.mean[:, index].any()
        for branch, place in zip(before.branches, actions.choices, strict=True):
            if place:
                was, now = kept(place[1])
                assert_equal(after.branches[place[0]].logits[:, now], branch.logits[:, was])
                assert set(after.branches[place[0]].mode().flatten().tolist()) <= set(now)


@pytest.mark.parametrize(
    "case",
    [
        "sensor added in front",
        "camera stacked",
        "goal grown",
        "first goal",
        "widened",
        "layers of their own sizes widened",
    ],
)
@pytest.mark.parametrize("kind", ["ppo", "sac", "nsac"])
@torch.no_grad()
def test_the_critic_values_what_it_did(kind, case):
    old, new = grown(kind, CHANGES[case], ActionSpec(2, (3,)), ActionSpec(3, (3, 2)))
    action = torch.rand(AGENTS, 3)

    def values(trainer, seen):
        critic = trainer.critic
        own = action[:, : trainer.spec.actions.continuous]
        if kind == "ppo":
            return critic.head(critic.body.encode(seen))
        if kind == "sac":
            return critic.evaluate(critic.trunk(seen)[0], own)[..., :3]
        return critic(trainer.policy.body.encode(seen), own)[..., :4]

    before, after = observations(old.policy, new.policy, CHANGES[case].places)
    assert_equal(values(new, after), values(old, before))


@pytest.mark.parametrize("kind", ["ppo", "poca", "nsac"])
def test_new_inputs_and_units_learn(kind):
    _, new = grown(kind, Change([vector(3)], [vector(4)], [], widened={"hidden_units": 20}))
    layers = [each for each in new.policy.modules() if isinstance(each, torch.nn.Linear)]
    assert not layers[0].weight[:16, 3].any()
    assert not layers[1].weight[:16, 16:].any()
    while not new.is_ready():
        fill(new, ticks=20, agents=AGENTS)
    new.update()
    assert layers[0].weight[:16, 3].any()
    assert layers[1].weight[:16, 16:].any()


def test_the_report_names_what_was_kept_added_and_dropped(caplog):
    caplog.set_level(logging.INFO, "rltrain")
    change = Change([rays(9), vector(3), vector(2, name="Old")], [camera(), rays(12), vector(5)], [])
    grown("ppo", attrs.evolve(change, widened={"hidden_units": 20}), ActionSpec(1, (2,)), ActionSpec(2, (3,)))
    for line in [
        "added    CameraSensor image [3, 20, 20]",
        "; added 1, 5, 9 (assuming that 3 rays went from 1 to 2 tags, the change is at the end of the tags)",
        "kept     VectorSensor_size5 vector [5], which was VectorSensor_size3 vector [3]; added 3-4",
        "dropped  Old vector [2]",
        "kept     continuous actions; added 1",
        "kept     branch 0; added 2",
        "widened  hidden_units from 16 to 20",
        "It acts as if the dropped inputs were 0",
    ]:
        assert line in caplog.text


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("ppo", Change([goal(2)], [goal(2)], [], widened={"hidden_units": 20}), "only a multiple of 16"),
        ("nsac", Change([camera()], [camera()], [], widened={"hidden_units": 20}), "only a multiple of 16"),
        ("ppo", Change([camera(), vector(2)], [camera(1), vector(2)], []), "dropped image"),
        ("ppo", Change([entities()], [entities(), entities(name="More")], []), "share one attention"),
        ("ppo", Change([goal(2)], [vector(3, name="Goal")], []), "no longer conditions"),
    ],
)
def test_what_cannot_be_exact_is_said(caplog, kind, change, words):
    grown(kind, change)
    assert "does not act exactly as before" in caplog.text
    assert words in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "init_map", "words"),
    [
        ([rays(35)], [rays(49)], {}, "not one tag more or less"),
        ([vector(2), vector(3)], [vector(4)], {}, "unclear which"),
        ([vector(2, name="A")], [vector(3, name="B")], {}, "None of the checkpoint's sensors"),
        ([vector(2)], [vector(4)], {"VectorSensor": {"added": [0]}}, "do not explain"),
        ([vector(2)], [vector(3)], {"VectorSensor": {"added": [-1]}}, "do not explain"),
        ([vector(2)], [vector(3)], {"VectorSenor": {"added": [0]}}, "Did you mean 'VectorSensor'"),
        ([rays(9)], [rays(12)], {"RayPerceptionSensor": {"rays": 5}}, "cannot both be 5 rays"),
        ([rays(21)], [rays(33)], {}, "old_rays: 7"),  # or three rays, with four more tags
        ([rays(21)], [rays(33)], {"RayPerceptionSensor": {"old_rays": 7, "rays": 5}}, "cannot be 7 and 5 rays"),
        ([rays(12)], [rays(24)], {"RayPerceptionSensor": {"old_rays": 3}}, "odd numbers of rays"),
    ],
)
def test_what_is_unclear_is_refused(old, new, init_map, words):
    with pytest.raises(UserError, match=words):
        grown("ppo", Change(old, new, [], init_map=init_map))


@pytest.mark.parametrize(
    ("old", "new", "change", "sources"),
    [
        (5, 9, {"old_rays": 5}, [0, None, None, 1, 2, None, None, 3, 4]),
        (9, 5, {"old_rays": 9, "rays": 5}, [0, 3, 4, 7, 8]),
        (7, 9, {"old_rays": 7}, [0, 1, 2, None, None, 3, 4, 5, 6]),  # 1/3 and 2/3 are nearest to 1/4 and 3/4
        (1, 3, {"old_rays": 1}, [0, None, None]),
        (3, 5, {"old_rays": 3, "left_to_right": True}, [0, None, 1, None, 2]),
    ],
)
def test_each_ray_comes_from_the_nearest_old_one(old, new, change, sources):
    before, now = (BehaviorSpec((rays(3 * count),), ActionSpec(1)) for count in (old, new))
    values = match(before, now, {"RayPerceptionSensor": InitChange(**change)}).sensors[0].values
    assert values == [NEW if ray is None else 3 * ray + place for ray in sources for place in range(3)]


def test_a_branch_that_may_have_been_added_in_front_is_refused():
    with pytest.raises(UserError, match="unclear how the branches"):
        grown("ppo", Change([vector(3)], [vector(3)], []), ActionSpec(0, (2,)), ActionSpec(0, (3, 2)))


@pytest.mark.parametrize(
    "network", [{"hidden_units": 8}, {"num_layers": 3}, {"normalize": False}, {"memory": {"sequence_length": 4}}]
)
def test_another_make_of_network_is_refused(network):
    with pytest.raises(Misfit):
        grown("ppo", Change([vector(3)], [vector(4)], [], widened=network))


def test_a_head_whose_layout_is_guessed_wrongly_is_refused(mocker):
    class Backwards(Policy):
        def __init__(self, spec, settings):
            super().__init__(spec, settings)
            self.head = linear(self.body.size, spec.actions.continuous)

        def distribution(self, features, mask):
            return Deterministic(self.head(features).flip(1))

    mocker.patch.object(
        PPO, "make_policy", classmethod(lambda _, spec, config: Backwards(spec, config.network_settings))
    )
    mocker.patch.object(Backwards, "needs_log_probs", True)
    with pytest.raises(Misfit, match="would not act as it did"):
        grown("ppo", Change([vector(3)], [vector(3)], []), ActionSpec(2), ActionSpec(3))
