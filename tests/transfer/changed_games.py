"""Changes to a game, each with the place where every old observation has gone."""

import attrs

from rltrain import ActionSpec, ObservationSpec


def vector(size, stacks=1, name=None, is_goal=False):
    name = name or f"VectorSensor_size{size}"
    return ObservationSpec((size * stacks,), f"StackingSensor_size{stacks}_" * (stacks > 1) + name, is_goal=is_goal)


def rays(size, stacks=1, name="RayPerceptionSensor"):
    return vector(size, stacks, name)


def goal(size):
    return vector(size, name="Goal", is_goal=True)


def camera(channels=3, name="CameraSensor"):
    return ObservationSpec((channels, 20, 20), name)


def entities(count=3, features=4, name="BufferSensor"):
    return ObservationSpec((count, features), name)


@attrs.frozen
class Change:
    old: list
    new: list
    places: list  # for each old sensor: its new index, and each value's new place. None is dropped
    network: dict = attrs.Factory(dict)
    widened: dict = attrs.Factory(dict)
    init_map: dict = attrs.Factory(dict)


def same(index, size):
    return index, list(range(size))


LSTM = {"memory": {"sequence_length": 4, "memory_size": 8}}
GRU = {"memory": {"sequence_length": 4, "memory_size": 8, "cell": "gru"}}
IGNORED_RAYS = {"RayPerceptionSensor": {"kind": "ignore"}}
ALL = [vector(3), camera(), entities(), goal(2)]
ALL_KEPT = [same(0, 3), same(1, 3), same(2, 4), same(3, 2)]

CHANGES = {
    "values appended": Change([vector(3)], [vector(5)], [same(0, 3)]),
    "values cut off": Change([vector(3)], [vector(2)], [(0, [0, 1, None])]),
    "values mapped": Change(
        [vector(3)], [vector(3)], [(0, [1, None, 2])], init_map={"VectorSensor": {"added": [0], "removed": [1]}}
    ),
    "sensor added in front": Change([vector(16)], [rays(9), vector(16)], [same(1, 16)]),
    "sensor removed": Change([rays(9), vector(3)], [vector(3)], [None, same(0, 3)]),
    "sensors swapped": Change(
        [vector(8, name="A"), vector(8, name="B")], [vector(8, name="B"), vector(8, name="A")], [same(1, 8), same(0, 8)]
    ),
    "sensor renamed and grown": Change(
        [vector(2, name="A")], [vector(3, name="B")], [same(0, 2)], init_map={"B": {"was": "A"}}
    ),
    "stacking turned on": Change([rays(9), vector(2)], [vector(2, 3), rays(9)], [same(1, 9), (0, [4, 5])]),
    "stacked values appended": Change([vector(2, 2)], [vector(3, 2)], [(0, [0, 1, 3, 4])]),
    "fewer stacks": Change([vector(2, 3)], [vector(2, 2)], [(0, [None, None, 0, 1, 2, 3])]),
    "tag added": Change([rays(9)], [rays(12)], [(0, [0, 2, 3, 4, 6, 7, 8, 10, 11])]),
    "tag removed": Change([rays(12)], [rays(9)], [(0, [0, None, 1, 2, 3, None, 4, 5, 6, None, 7, 8])]),
    "rays doubled": Change([rays(12)], [rays(20)], [(0, [0, 1, 2, 3, *range(12, 20)])]),
    "stacked tag added": Change([rays(3, 2)], [rays(4, 2)], [(0, [0, 2, 3, 4, 6, 7])]),
    "tags mapped": Change(
        [rays(9, name="Eyes")],
        [rays(15, name="Eyes")],
        [(0, [1, 3, 4, 6, 8, 9, 11, 13, 14])],
        init_map={"Eyes": {"rays": 3, "added": [0, 2]}},
    ),
    "camera added": Change([vector(3)], [camera(), vector(3)], [same(1, 3)]),
    "camera stacked": Change([camera()], [vector(2), camera(6, "StackingSensor_size2_CameraSensor")], [(1, [3, 4, 5])]),
    "grid tag added": Change(
        [camera(2, "GridSensor")], [camera(3, "GridSensor")], [same(0, 2)], {"vis_encode_type": "fully_connected"}
    ),
    "first goal": Change([vector(3)], [goal(2), vector(3)], [same(1, 3)]),
    "first goal, one layer": Change([vector(3)], [goal(2), vector(3)], [same(1, 3)], {"num_layers": 1}),
    "goal grown": Change([goal(2), vector(3)], [goal(3), vector(4)], [same(0, 2), same(1, 3)], {"num_layers": 1}),
    "last goal removed": Change([goal(2), vector(3)], [vector(3)], [None, same(0, 3)]),
    "first entities": Change([vector(3)], [entities(), vector(3)], [same(1, 3)]),
    "entities grown": Change([entities()], [entities(3, 6), vector(2)], [same(0, 4)]),
    "entities removed": Change([entities(name="A"), entities()], [entities()], [None, same(0, 4)]),
    "widened": Change([vector(3)], [vector(4)], [same(0, 3)], widened={"hidden_units": 21}),
    "lstm widened": Change(
        [vector(3)],
        [vector(4)],
        [same(0, 3)],
        LSTM,
        {"hidden_units": 21, "memory": LSTM["memory"] | {"memory_size": 14}},
    ),
    "gru widened": Change([vector(3)], [vector(4)], [same(0, 3)], GRU, {"memory": GRU["memory"] | {"memory_size": 11}}),
    "everything widened": Change(ALL, [*ALL, rays(9)], ALL_KEPT, LSTM, {"hidden_units": 32}),
    "layers of their own sizes widened": Change(
        [goal(2), vector(3), camera()],
        [goal(2), vector(4), camera()],
        [same(0, 2), same(1, 3), same(2, 3)],
        {"layer_sizes": [6, 4], "activation": "tanh", "critic": {"layer_sizes": [4, 6]}},
        {"layer_sizes": [9, 8], "critic": {"layer_sizes": [8, 12]}},
    ),
    "sensor left out": Change(
        [rays(9), vector(3)], [rays(9), vector(3)], [None, same(1, 3)], widened={"sensors": IGNORED_RAYS}
    ),
    "sensor no longer left out": Change(
        [rays(9), vector(3)], [rays(9), vector(3)], [None, same(1, 3)], {"sensors": IGNORED_RAYS}, {"sensors": None}
    ),
    "beside a flattened camera": Change(
        [camera()],
        [vector(2), camera()],
        [same(1, 3)],
        {"sensors": {"CameraSensor": {"kind": "vector"}}, "normalize": False},
    ),
    "not normalized": Change([vector(3)], [rays(9), vector(4)], [same(1, 3)], {"normalize": False}),
}


@attrs.frozen
class ActionChange:
    old: ActionSpec
    new: ActionSpec
    continuous: list  # each old action's new place
    choices: list  # for each old branch: its new index, and each choice's new place
    init_map: dict = attrs.Factory(dict)


ACTION_CHANGES = {
    "continuous added": ActionChange(ActionSpec(2), ActionSpec(3), [0, 1], []),
    "continuous removed": ActionChange(ActionSpec(2), ActionSpec(1), [None, 0], [], {"continuous": {"removed": [0]}}),
    "choice added": ActionChange(ActionSpec(0, (2, 3)), ActionSpec(0, (3, 3)), [], [same(0, 2), same(1, 3)]),
    "choice removed": ActionChange(
        ActionSpec(0, (3, 2)),
        ActionSpec(0, (2, 2)),
        [],
        [(0, [0, None, 1]), same(1, 2)],
        {"branch_0": {"removed": [1]}},
    ),
    "branch added": ActionChange(
        ActionSpec(0, (3,)), ActionSpec(0, (2, 3)), [], [same(1, 3)], {"branches": {"added": [0]}}
    ),
    "branch removed": ActionChange(ActionSpec(0, (3, 2)), ActionSpec(0, (3,)), [], [same(0, 3), None]),
    "first branch": ActionChange(ActionSpec(2), ActionSpec(2, (3,)), [0, 1], []),
    "first continuous": ActionChange(ActionSpec(0, (3,)), ActionSpec(2, (3,)), [], [same(0, 3)]),
    "both": ActionChange(ActionSpec(2, (2,)), ActionSpec(3, (3, 4)), [0, 1], [same(0, 2)]),
}
