"""Matches the sensors and actions of a changed game to those that the old agent had."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from rltrain.config.settings import InitChange
from rltrain.errors import UserError, did_you_mean
from rltrain.specs import BehaviorSpec, ObservationSpec

NEW = -1
Sources = list[int]  # for each new position, its old position, or NEW if it has none

_STACK = re.compile(r"StackingSensor_size([1-9]\d{0,8})_")
_RAY = re.compile(r"Ray|(?<![A-Za-z])ray")
_UNCHANGED = InitChange()


@attrs.frozen
class SensorMatch:
    """A sensor that the old agent had too, at the index `old`.

    `values` gives the old position of each number of a vector, channel of an image, or feature of an entity.
    """

    old: int
    values: Sources
    assumption: str = ""


@attrs.frozen
class Match:
    """Says which old sensor, value or action each new one corresponds to."""

    old: BehaviorSpec
    new: BehaviorSpec  # with the old `scale` for each sensor that is kept
    sensors: dict[int, SensorMatch]  # the sensors that are kept, by their new index
    continuous: Sources
    branches: Sources
    choices: list[Sources]  # for each new branch, the old position of each of its choices

    @property
    def is_identity(self) -> bool:
        order = [each.old for each in self.sensors.values()]
        lists = [order, self.continuous, self.branches, *self.choices, *(each.values for each in self.sensors.values())]
        has_all = len(self.sensors) == len(self.new.observations)
        return self.old.fits(self.new) and has_all and all(each == list(range(len(each))) for each in lists)

    @property
    def dropped_sensors(self) -> list[int]:
        kept = {each.old for each in self.sensors.values()}
        return [index for index in range(len(self.old.observations)) if index not in kept]


def width_of(sensor: ObservationSpec) -> int:
    return sensor.shape[sensor.kind == "entities"]


def match(old: BehaviorSpec, new: BehaviorSpec, changes: Mapping[str, InitChange]) -> Match:
    """Match `new` to `old`. `changes` is the config's `init_map`. Raises `UserError` if the match is ambiguous."""
    branch_keys = [f"branch_{index}" for index in range(len(new.actions.branches))]
    action_keys = ["continuous", "branches", *branch_keys]
    by_sensor = {_find(key, new, action_keys): change for key, change in changes.items() if key not in action_keys}
    sensors = {}
    observations = list(new.observations)
    for index, source in sorted(_pairs(old, new, by_sensor).items()):
        before = old.observations[source]
        change = by_sensor.get(index, _UNCHANGED)
        if _can_become(before, observations[index], change):
            sensors[index] = SensorMatch(source, *_values(before, observations[index], change, _key(new, index)))
            observations[index] = attrs.evolve(observations[index], scale=before.scale)
    if not sensors:
        raise UserError(
            "None of the checkpoint's sensors is left. If one was renamed, give its old name as `was` in init_map.\n"
            + old.beside(new, ("checkpoint", "environment"))
        )

    continuous = _edited(old.actions.continuous, new.actions.continuous, changes.get("continuous"), "continuous")
    branches = _branches(old.actions.branches, new.actions.branches, changes.get("branches"))
    choices = [
        _edited(0 if source == NEW else old.actions.branches[source], size, changes.get(key), key)
        for source, size, key in zip(branches, new.actions.branches, branch_keys, strict=True)
    ]
    if all(source == NEW for source in continuous + branches):
        raise UserError(f"None of the checkpoint's actions ({old.actions}) is left. Train from scratch.")
    return Match(old, attrs.evolve(new, observations=tuple(observations)), sensors, continuous, branches, choices)


def _stem(name: str) -> str:
    """Strip the size and the stack count that Unity puts into a sensor's default name."""
    return re.sub(r"_size\d+$", "", _STACK.sub("", name))


def stacks_of(sensor: ObservationSpec) -> int:
    """Return how many observations the sensor stacks. Unity puts that number into the sensor's name."""
    count = math.prod(map(int, _STACK.findall(sensor.name)))
    return count if sensor.kind != "entities" and width_of(sensor) % count == 0 else 1


def _key(spec: BehaviorSpec, index: int) -> str:
    """Return a key that names this sensor in `init_map`."""
    stems = [_stem(sensor.name) for sensor in spec.observations]
    return stems[index] if stems[index] and stems.count(stems[index]) == 1 else f"obs_{index}"


def _find(key: str, spec: BehaviorSpec, other_keys: Sequence[str] = ()) -> int:
    sensors = enumerate(spec.observations)
    found = [index for index, each in sensors if key in (each.name, _stem(each.name), f"obs_{index}")]
    if len(found) != 1:
        keys = [*(_key(spec, index) for index in range(len(spec.observations))), *other_keys]
        raise UserError(f"init_map: '{key}' names {len(found)} sensors. {did_you_mean(key, keys)}")
    return found[0]


def _pairs(old: BehaviorSpec, new: BehaviorSpec, changes: Mapping[int, InitChange]) -> dict[int, int]:
    """Map new sensor indices to old ones. The most reliable rule comes first, and later rules pair what is left."""
    pairs = {index: _find(change.was, old) for index, change in changes.items() if change.was}
    if len(set(pairs.values())) < len(pairs):
        raise UserError("init_map: two sensors have the same `was`. Remove one.")
    candidates = [index for index in range(len(new.observations)) if not changes.get(index, _UNCHANGED).is_new]
    rules: list[Callable[[ObservationSpec], Any]] = [lambda each: each.shape, lambda each: each.kind]
    if all(each.name for each in old.observations):
        rules = [
            lambda each: (each.name, each.shape),
            lambda each: (_stem(each.name), each.kind),
            lambda each: each.shape,  # for renamed sensors
        ]
    for rule in rules:
        for mark in dict.fromkeys(map(rule, old.observations)):
            olds = [i for i, each in enumerate(old.observations) if rule(each) == mark and i not in pairs.values()]
            news = [i for i in candidates if rule(new.observations[i]) == mark and i not in pairs]
            if olds and news and len(olds) != len(news):
                if old.fits(new):  # the shapes are unchanged, so a later rule pairs the sensors in order
                    continue
                raise UserError(
                    f"It is unclear which of the checkpoint's {[_key(old, i) for i in olds]} became which of "
                    f"{[_key(new, i) for i in news]}. Say so in init_map, such as with "
                    f"`{_key(new, news[0])}: {{was: {_key(old, olds[0])}}}`, or with `is_new: true`."
                )
            pairs |= zip(news, olds, strict=False)
    return pairs


def _can_become(old: ObservationSpec, new: ObservationSpec, change: InitChange) -> bool:
    """Whether a sensor's weights can be kept. An image must keep its resolution and colors; a grid may gain tags."""
    if old.kind != "image" or new.kind != "image":
        return old.kind == new.kind
    has_same_channels = old.shape[0] // _old_stacks(old, new, change) == new.shape[0] // stacks_of(new)
    is_edited = bool(change.added or change.removed) or "Grid" in new.name
    return old.shape[1:] == new.shape[1:] and (has_same_channels or is_edited or old.shape == new.shape)


def _old_stacks(old: ObservationSpec, new: ObservationSpec, change: InitChange) -> int:
    """Return how many frames the old sensor stacked.

    If its name does not say, assume that either the number or the size of the frames is unchanged.
    """
    if change.old_stacks:
        if width_of(old) % change.old_stacks:
            raise UserError(f"init_map: {width_of(old)} values cannot have been {change.old_stacks} stacks.")
        return change.old_stacks
    if _STACK.search(old.name) or (old.name and _stem(old.name) == _stem(new.name)):
        return stacks_of(old)
    stacks = stacks_of(new)
    frame = width_of(new) // stacks
    if stacks > 1 and width_of(old) and frame and width_of(old) % frame == 0:
        return width_of(old) // frame
    return stacks if width_of(old) % stacks == 0 else 1


def _values(old: ObservationSpec, new: ObservationSpec, change: InitChange, key: str) -> tuple[Sources, str]:
    """Return each value's old position, and a text on what was assumed. Stacked frames are aligned at the newest."""
    stacks = stacks_of(new)
    old_stacks = _old_stacks(old, new, change)
    size = width_of(new) // stacks
    old_size = width_of(old) // old_stacks
    if not (size and old_size):  # the sensor is or was ignored
        return [NEW] * width_of(new), ""
    is_edited = bool(change.added or change.removed)
    looks_like_rays = not is_edited and size != old_size and new.kind == "vector" and _RAY.search(new.name)
    old_rays = rays = 0
    if change.rays or change.old_rays or looks_like_rays:
        old_rays, rays = _ray_counts(old_size, size, change, key)
        frame = _ray_frame(old_size // old_rays, size // rays, _nearest_rays(old_rays, rays, change), change, key)
    else:
        frame = _edited(old_size, size, change, key)
    values = [
        NEW if source == NEW or stack < 0 else stack * old_size + source
        for stack in range(old_stacks - stacks, old_stacks)
        for source in frame
    ]
    assumed = []
    if max(stacks, old_stacks) > 1 and old.shape != new.shape:
        assumed.append(f"{old_stacks} stacks of {old_size} became {stacks} of {size}")
    if rays != old_rays:
        order = "from left to right" if change.left_to_right else "in Alternating Ray Order"
        assumed.append(f"{old_rays} rays became {rays}, {order} and with the same Max Ray Degrees")
    old_width, width = old_size // (old_rays or 1), size // (rays or 1)
    if rays and width != old_width:
        assumed.append(f"{rays} rays went from {old_width - 2} to {width - 2} tags")
    if width != old_width and not is_edited:
        assumed.append(f"the change is at the end{' of the tags' * bool(rays)}")
    return values, ", ".join(assumed)


def _ray_counts(old_size: int, size: int, change: InitChange, key: str) -> tuple[int, int]:
    """Return the old and the new number of rays. Unless `init_map` gives them, the sizes must allow only one answer."""
    if old_rays := change.old_rays or change.rays:
        rays = change.rays or size * old_rays // old_size
        counts = ((old_size, old_rays), (size, rays))
        if any(not count or total % count or total < 2 * count for total, count in counts):
            what = f"both be {rays}" if rays == old_rays else f"be {old_rays} and {rays}"
            raise UserError(f"init_map: '{key}' went from {old_size} to {size} values, which cannot {what} rays.")
        if rays != old_rays and not (rays % 2 and old_rays % 2):
            raise UserError(f"init_map: '{key}' needs odd numbers of rays, each 2 x Rays Per Direction + 1.")
        return old_rays, rays
    rays = abs(size - old_size)
    if rays % 2 and size % rays == 0 and min(size, old_size) >= 2 * rays:  # one tag more or less
        return rays, rays
    width = math.gcd(old_size, size)
    old_rays, rays = old_size // width, size // width
    # Accept a changed number of rays only if each ray's size is a power of two. Otherwise the sizes could also be
    # explained by a change in the number of tags.
    if width > 1 and width.bit_count() == 1 and rays % 2 and old_rays % 2 and min(rays, old_rays) > 1:
        return old_rays, rays
    raise UserError(
        f"The ray sensor '{key}' went from {old_size} to {size} values, which is not one tag more or less. Give its "
        f"numbers of rays before and now in init_map, such as `{key}: {{old_rays: 7, rays: 11}}`. Each is 2 x Rays Per "
        "Direction + 1. Or list the values as `added` and `removed`, or set `is_new: true`."
    )


def _nearest_rays(old_rays: int, rays: int, change: InitChange) -> Sources:
    """Pair each ray of the sensor that has fewer with the ray of the other that is nearest in angle.

    Unity spreads the rays of each side evenly up to Max Ray Degrees. By default, it lists the middle ray first, and
    then the two sides in turn.
    """
    if rays == old_rays:
        return list(range(rays))
    fewer = min(old_rays, rays) // 2

    def index(step: int, per_side: int) -> int:
        """Return the index of the ray that is nearest to `step` / `fewer` of the widest angle."""
        own = round(step * per_side / max(fewer, 1))
        return per_side + own if change.left_to_right else 2 * abs(own) - (own < 0)

    pairs = {index(step, rays // 2): index(step, old_rays // 2) for step in range(-fewer, fewer + 1)}
    return [pairs.get(ray, NEW) for ray in range(rays)]


def _ray_frame(old_width: int, width: int, rays: Sources, change: InitChange, key: str) -> Sources:
    """Map a ray sensor's values. Each ray has a value for each tag, a flag for a miss, and a distance."""
    one_ray = [*_edited(old_width - 2, width - 2, change, key), old_width - 2, old_width - 1]
    return [NEW if NEW in (ray, source) else ray * old_width + source for ray in rays for source in one_ray]


def _branches(old: tuple[int, ...], new: tuple[int, ...], change: InitChange | None) -> Sources:
    shorter, longer = sorted([old, new], key=len)
    remaining = iter(longer)
    if change is None and shorter != longer[: len(shorter)] and all(size in remaining for size in shorter):
        raise UserError(
            f"It is unclear how the branches {list(old)} became {list(new)}. List them in init_map, such as with "
            f"`branches: {{{'added' if len(new) > len(old) else 'removed'}: [0]}}`."
        )
    return _edited(len(old), len(new), change, "branches")


def _edited(old_size: int, size: int, change: InitChange | None, key: str) -> Sources:
    """Return each position's old position, by `added` and `removed`. Without them, assume a change at the end."""
    if change is None or not (change.added or change.removed):
        return [index if index < old_size else NEW for index in range(size)]
    added = set(change.added)
    removed = set(change.removed)
    is_in_range = added <= set(range(size)) and removed <= set(range(old_size))
    if not is_in_range or old_size - len(removed) + len(added) != size:
        raise UserError(
            f"init_map: '{key}' went from {old_size} to {size}, which added {change.added} and removed "
            f"{change.removed} do not explain. Positions count from 0. Remove any entry left from an earlier run."
        )
    kept = (index for index in range(old_size) if index not in removed)
    return [NEW if index in added else next(kept) for index in range(size)]
