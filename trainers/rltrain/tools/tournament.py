"""`rltrain tournament`: plays each model (an entrant) against every other, on both sides, and rates them."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import attrs
import numpy as np

from rltrain.config.loading import Override
from rltrain.config.settings import AgentRole, Config
from rltrain.envs.base import Stopped
from rltrain.envs.opening import split_prefix
from rltrain.envs.pool import EnvPool
from rltrain.errors import RltrainError, UserError
from rltrain.play import ratings
from rltrain.play.matches import AWAY, HOME, Arena, NoSides, Player, Sides, rivals_in
from rltrain.play.playback import playing
from rltrain.play.sampler import LocalSampler, require_fit
from rltrain.run.interrupts import stop_on_signals
from rltrain.tools.fixed_models import read_fixed_models
from rltrain.tools.terminal import progress_bar
from rltrain.tools.trained import ALL, TrainedRun

log = logging.getLogger(__name__)

MAX_ENTRANTS = 50  # the number of matches grows with the square of this
ODD_AGAINST_EVEN = {"*[13579]": AgentRole(team=1)}  # for PettingZoo agents such as player_1 and player_2


@attrs.frozen
class Rating:
    """One entrant's rating. `ci95` is half the width of its 95% interval, relative to the mean of all entrants."""

    name: str
    rating: float
    ci95: float
    games: int


@attrs.frozen(eq=False)
class Table:
    """A tournament's results, best first. `wins` and `draws` are [n, n], for each row against each column."""

    ranking: list[Rating]
    wins: np.ndarray
    draws: np.ndarray


def entrants_at(paths: Sequence[Path], which: str | None) -> list[TrainedRun]:
    """Load the models that compete. By default, these are all checkpoints of one run, or each run's exported model."""
    distinct = list({path.resolve(): path for path in paths}.values())
    which = which or (ALL if len(distinct) == 1 else None)
    entrants = []
    for path in distinct:
        if path.is_file():
            entrants.append(TrainedRun.open(path))
        else:
            entrants += TrainedRun.history(path) if which == ALL else [TrainedRun.open(path, which)]
    if len(entrants) < 2:
        raise UserError(f"A tournament needs two players, and {entrants[0].name} is the only one. Name another.")
    if len(entrants) > MAX_ENTRANTS:
        raise UserError(f"{len(entrants)} players are more than {MAX_ENTRANTS}, the limit. Name fewer checkpoints.")
    return entrants


def play(
    entrants: Sequence[TrainedRun], overrides: Iterable[Override], games: int, deterministic: bool, by_total: bool
) -> Table:
    """Play `games` games for each pair. The first entrant with a run folder supplies the env and the lesson."""
    host = next((each for each in entrants if each.folder), entrants[0])
    config = host.config(overrides)
    wins = np.zeros((len(entrants), len(entrants)), np.int64)
    draws = np.zeros_like(wins)
    stop = threading.Event()
    try:
        with stop_on_signals(stop), _open_game(host, config, stop) as (sampler, sides):
            # The entrants play these behaviors, even if the config lists them under fixed_models.
            rivals = sides.behaviors(HOME) | sides.behaviors(AWAY)
            bystanders = {name: path for name, path in config.fixed_models.items() if name not in rivals}
            sampler.hold_fixed(read_fixed_models(attrs.evolve(config, fixed_models=bystanders)))
            arena = Arena(sampler, sides, host.task(config).parameters, deterministic, by_total)
            players = [_player(each, sampler.envs, config) for each in entrants]
            schedule = _schedule(entrants, players, sides, games)
            with progress_bar(f"Playing {len(schedule)} matches") as show:
                for number, (home, away, count) in enumerate(schedule):

                    def on_games(ended: int, number: int = number, count: int = count) -> None:
                        show((number + ended / count) / len(schedule))

                    result = arena.play(players[home], players[away], count, on_games)
                    wins[home, away] += result.wins
                    wins[away, home] += result.losses
                    draws[[home, away], [away, home]] += result.draws
    except Stopped:
        if not ratings.are_linked(wins + wins.T + draws):
            raise RltrainError("The tournament was stopped before every player had played.") from None
        log.warning("The tournament was stopped early. These ratings are of the matches that had ended.")
    if not wins.any():
        cure = "" if by_total else " If points gathered along the way decide this game, pass --by total."
        log.warning("Every game was a draw.%s", cure)
    return _table([each.name for each in entrants], wins, draws)


@contextlib.contextmanager
def _open_game(host: TrainedRun, config: Config, stop: threading.Event) -> Iterator[tuple[LocalSampler, Sides]]:
    """Open the environments, and find their sides. PettingZoo agents without teams are split into odd and even."""
    settings = config.env_settings
    with playing(config, None, stop) as sampler:
        sampler.envs.set_parameters(host.task(config).parameters)
        try:
            sides = Sides.scout(sampler.envs, rivals_in(config))
        except NoSides:
            if settings.agents or split_prefix(settings.env_path)[0] != "pettingzoo":
                raise
        else:
            yield sampler, sides
            return
    log.info("env_settings.agents names no teams, so agents with odd numbers play those with even ones.")
    with_teams = attrs.evolve(config, env_settings=attrs.evolve(settings, agents=ODD_AGAINST_EVEN))
    with _open_game(host, with_teams, stop) as game:
        yield game


def _player(entrant: TrainedRun, envs: EnvPool, config: Config) -> Player:
    policies = {}
    try:
        for name, spec in envs.specs.items():
            if model := entrant.model_for(name, envs.specs):
                policies[name] = entrant.policy_of(model, spec, config)
                require_fit(name, policies[name].spec, spec)
    except UserError as error:
        raise UserError(f"{entrant.name} cannot play. {error}") from error
    return policies


def _schedule(
    entrants: Sequence[TrainedRun], players: Sequence[Player], sides: Sides, games: int
) -> list[tuple[int, int, int]]:
    """Return each match as (home model, away model, games). A model that can play only one side always gets it."""
    can_play = [[sides.behaviors(side) <= player.keys() for side in (HOME, AWAY)] for player in players]
    needs = f"One side needs {sorted(sides.behaviors(HOME))}, and the other {sorted(sides.behaviors(AWAY))}."
    for entrant, own in zip(entrants, can_play, strict=True):
        if not any(own):
            raise UserError(f"{entrant.name} has {sorted(entrant.models)}, which can play neither side. {needs}")
    schedule = []
    met = np.zeros((len(players), len(players)))
    for pair in itertools.combinations(range(len(players)), 2):
        legs = [(home, away) for home, away in (pair, pair[::-1]) if can_play[home][HOME] and can_play[away][AWAY]]
        schedule += [(home, away, -(-games // len(legs))) for home, away in legs]
        met[pair] = len(legs)
    if not ratings.are_linked(met + met.T):
        raise UserError(f"These players all have the same side. {needs} Add an opponent, or give runs' folders.")
    return schedule


def _table(names: list[str], wins: np.ndarray, draws: np.ndarray) -> Table:
    rating, interval = ratings.rate(wins, draws)
    games = (wins + wins.T + draws).sum(axis=1)
    order = np.argsort(-rating, kind="stable")
    ranking = [Rating(names[each], float(rating[each]), float(interval[each]), int(games[each])) for each in order]
    return Table(ranking, wins[np.ix_(order, order)], draws[np.ix_(order, order)])
