"""Packs a worker's env steps (ticks) for transfer, and merges those of many workers in the training process.

Processing a tick takes about as long for twelve agents as for a thousand. So the first ticks of all workers are merged
into one `Block`, then their second ticks, and so on.
"""

from __future__ import annotations

import functools
import itertools
import pickle
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltrain.play.messages import Block, Policies, Rollout
from rltrain.specs import Actions, Decisions, Steps

# A merged tick has at most `backlog` / this many rows. Updates run only between ticks, so larger ticks would overfill
# the trainer's buffer.
TICKS_PER_BACKLOG = 8

Columns = dict[str, np.ndarray]

_STEP_FIELDS = ("agent", "mask", "reward", "status", "team", "group", "group_reward")
_OPPONENTS = "opponents' "  # the prefix of the tables that hold `Block.opponents`


class Table(NamedTuple):
    """Rows as bytes, which unpickle much faster than one array per column. The column `tick` holds each row's tick."""

    layout: bytes  # the pickled NumPy dtype that describes one row of `data`
    data: bytes
    rows: int


class JoinedBlock(NamedTuple):
    """Consecutive `Block`s of one behavior, from one worker and with the same `task_version`, packed for transfer."""

    behavior: str
    task_version: int
    updates: list[float]  # for each tick, the update count of the policy that acted
    widest: int  # the number of rows in the largest tick
    slots: int  # the highest agent index, plus one
    tables: dict[str, Table]  # keyed by the name of the `Block` field
    measures: np.ndarray | None  # for each row of steps, the numbers from its episode's last `info`


def join(blocks: Sequence[Block]) -> list[JoinedBlock]:
    """Pack a worker's blocks, grouped by behavior and task version."""
    runs = defaultdict(list)
    for block in blocks:
        runs[block.behavior, block.task_version].append(block)
    return [_joined(run) for run in runs.values()]


def merge_workers(by_worker: dict[int, list[JoinedBlock]], workers: int, policies: Policies) -> list[Block]:
    """Merge the workers' ticks into blocks, in order. Agent indices are renumbered to be unique across workers."""
    alike: dict[Any, list[tuple[int, JoinedBlock]]] = defaultdict(list)
    for index, joined_blocks in by_worker.items():
        for each in joined_blocks:
            layouts = [
                each.tables[name].layout for name in sorted(each.tables) if name.endswith(("steps", "decisions"))
            ]
            alike[each.task_version, each.behavior, *layouts].append((index, each))
    blocks: list[Block] = []
    for (_, behavior, *_), parts in sorted(alike.items()):
        most_rows = policies[behavior].backlog // TICKS_PER_BACKLOG
        at_once = max(1, most_rows // max(1, *(part.widest for _, part in parts)))
        for start in range(0, len(parts), at_once):
            blocks += _ticks(dict(parts[start : start + at_once]), workers)
    return blocks


def _joined(blocks: list[Block]) -> JoinedBlock:
    by_field: dict[str, list[Columns]] = defaultdict(list)
    for tick, block in enumerate(blocks):
        for name, columns in _columns_of(block):
            by_field[name].append(columns | {"tick": np.full(len(next(iter(columns.values()))), tick, np.int32)})
    steps = [block.steps for block in blocks if block.steps]
    has_measures = any(each.measures is not None for each in steps)
    opponents = [block.opponents.steps for block in blocks if block.opponents and block.opponents.steps]
    return JoinedBlock(
        blocks[0].behavior,
        blocks[0].task_version,
        [block.updates for block in blocks],
        max(map(len, steps + opponents), default=0),
        max((int(each.agent.max()) + 1 for each in steps + opponents), default=0),
        {name: _table(ticks) for name, ticks in by_field.items()},
        np.concatenate([_or_nones(each.measures, len(each)) for each in steps]) if has_measures else None,
    )


def _columns_of(block: Block) -> Iterator[tuple[str, Columns]]:
    if steps := block.steps:
        sensors = {f"obs_{index}": values for index, values in enumerate(steps.observations)}
        yield "steps", {name: getattr(steps, name) for name in _STEP_FIELDS} | sensors
    if block.decisions:
        columns = block.decisions._asdict()
        columns |= columns.pop("action")._asdict()
        yield "decisions", {name: values for name, values in columns.items() if values is not None}
    for name, column in (("dropped", "agent"), ("skipped", "agent"), ("opponent_teams", "team")):
        if (values := getattr(block, name)) is not None:
            yield name, {column: values.astype(np.int64)}
    if block.opponents:
        yield from ((_OPPONENTS + name, columns) for name, columns in _columns_of(block.opponents))


def _table(ticks: list[Columns]) -> Table:
    columns = {name: np.concatenate([each[name] for each in ticks]) for name in ticks[0]}
    layout = pickle.dumps([(name, values.dtype.str, values.shape[1:]) for name, values in columns.items()])
    records = np.empty(len(columns["tick"]), _dtype(layout))
    for name, values in columns.items():
        records[name] = values
    return Table(layout, records.tobytes(), len(records))


def _ticks(parts: dict[int, JoinedBlock], workers: int) -> list[Block]:
    """Unpack the workers' blocks, and merge them into one block for each tick. `parts` is keyed by worker index."""
    first = next(iter(parts.values()))
    blocks = []
    for updates in itertools.zip_longest(*(part.updates for part in parts.values())):
        present = [each for each in updates if each is not None]
        block = Block(first.behavior, updates=statistics.fmean(present), task_version=first.task_version)
        block.ticks = len(present)
        blocks.append(block)
    opponents = [Block(first.behavior) for _ in blocks]
    for prefix, filled in (("", blocks), (_OPPONENTS, opponents)):
        for tick, columns in _by_tick(parts, prefix + "steps", workers):
            sensors = [columns.pop(name) for name in list(columns) if name.startswith("obs_")]
            filled[tick].steps = Steps(observations=sensors, **columns)
        for tick, columns in _by_tick(parts, prefix + "decisions", workers):
            action = Actions(columns["continuous"], columns["discrete"])
            optional = columns.get("log_prob"), columns.get("memory")
            filled[tick].decisions = Decisions(action, columns["env_continuous"], *optional)
    for block, theirs in zip(blocks, opponents, strict=True):
        block.opponents = theirs if theirs.steps else None
    for name in ("dropped", "skipped", "opponent_teams"):
        for tick, columns in _by_tick(parts, name, workers):
            setattr(blocks[tick], name, *columns.values())
    return blocks


def _by_tick(parts: dict[int, JoinedBlock], field: str, workers: int) -> Iterator[tuple[int, Columns]]:
    """Yield each tick's rows from all parts. Endings come first, and otherwise the parts keep their order."""
    tables = {index: part.tables[field] for index, part in parts.items() if field in part.tables}
    if not tables:
        return
    records = np.frombuffer(b"".join(each.data for each in tables.values()), _dtype(next(iter(tables.values())).layout))
    columns = {name: records[name] for name in records.dtype.names or ()}
    ticks = columns.pop("tick")
    if "agent" in columns:
        columns["agent"] = columns["agent"] * workers + np.repeat(list(tables), [each.rows for each in tables.values()])
    if field == "steps" and any(part.measures is not None for part in parts.values()):
        columns["measures"] = np.concatenate([_or_nones(parts[i].measures, each.rows) for i, each in tables.items()])
    order = np.argsort(2 * ticks + (columns["status"] == 0) if "status" in columns else ticks, kind="stable")
    columns = {name: values.take(order, axis=0) for name, values in columns.items()}
    start = 0
    for tick, end in enumerate(np.bincount(ticks).cumsum().tolist()):
        if end > start:
            yield tick, {name: values[start:end] for name, values in columns.items()}
        start = end


@functools.cache
def _dtype(layout: bytes) -> np.dtype:
    return np.dtype(pickle.loads(layout))


def _or_nones(measures: np.ndarray | None, rows: int) -> np.ndarray:
    return np.full(rows, None) if measures is None else measures


class Shard:
    """Makes one worker's agent indices (slots) unique among `count` workers: slot s becomes `s * count + index`."""

    def __init__(self, index: int, count: int) -> None:
        self._index = index
        self._count = count
        self._used: dict[str, int] = {}  # the number of slots that each behavior has used

    def adopt(self, rollout: Rollout, joined: Iterable[JoinedBlock] = ()) -> Rollout:
        """Renumber the rollout's slots in place, and divide its times by the number of workers."""
        for each in joined:
            self._note_slots(each.behavior, each.slots)
        for block in rollout.blocks:
            if block.steps:
                self._note_slots(block.behavior, int(block.steps.agent.max()) + 1)
                block.steps.agent = self._renumbered(block.steps.agent)
            block.dropped = None if block.dropped is None else self._renumbered(block.dropped)
            block.skipped = None if block.skipped is None else self._renumbered(block.skipped)
        rollout.env_seconds /= self._count
        rollout.acting_seconds /= self._count
        return rollout

    def drop_all_agents(self) -> list[Block]:
        """Return blocks that mark all of this worker's agents as dropped."""
        return [Block(name, dropped=self._renumbered(np.arange(used))) for name, used in self._used.items()]

    def _note_slots(self, behavior: str, slots: int) -> None:
        self._used[behavior] = max(self._used.get(behavior, 0), slots)

    def _renumbered(self, slots: np.ndarray) -> np.ndarray:
        return slots * self._count + self._index
