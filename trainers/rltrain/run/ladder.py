"""Rates the snapshots of self-play by the games that training plays anyway."""

from collections import defaultdict
from typing import Any

import numpy as np

from rltrain.play import ratings

Snapshot = tuple[str, int]  # a behavior, and how many of its snapshots came before
OPEN_SNAPSHOTS = 100  # of each behavior. Older ones keep their rating, so that a long run's fit stays quick
PRIOR_DRAWS = 4  # tie each snapshot to the one before it, so that a few lucky games do not lift it far


class Ladder:
    """The learner's games count for the snapshot that follows them.

    Unlike the running ELO, all games are fitted at once, with a term for what the learning team gains by its side.
    """

    def __init__(self) -> None:
        self.ratings: dict[Snapshot, float] = {}
        # By learner, opponent and learning team: the learner's points, and the games.
        self._scores: dict[tuple[Snapshot, Snapshot, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self.games = 0

    def record(self, learner: Snapshot, opponent: Snapshot, team: int, outcome: float) -> None:
        score = self._scores[learner, opponent, team]
        score[0] += outcome
        score[1] += 1
        self.games += 1

    def refit(self, newest: dict[str, int]) -> None:
        """Brings `ratings` up to date, as far as each behavior's `newest` snapshot."""
        free = [(name, n) for name, last in newest.items() for n in range(max(last - OPEN_SNAPSHOTS, 0), last + 1)]
        for key in [key for key in self._scores if key[0][1] < newest.get(key[0][0], 0) - OPEN_SNAPSHOTS]:
            del self._scores[key]
        teams = {team for _, _, team in self._scores}
        columns = {key: column for column, key in enumerate([*free, *sorted(teams)])}
        prior = [PRIOR_DRAWS / 2, PRIOR_DRAWS]
        # Each pairing: the sign of each rating in the first side's lead, its points, and the games.
        pairings: list[tuple[list[tuple[Any, int]], list[float]]] = [
            *(([(ours, 1), (theirs, -1), (team, 1)], score) for (ours, theirs, team), score in self._scores.items()),
            *(([((name, number), 1), ((name, number - 1), -1)], prior) for name, number in free),
            *(([(team, 1)], prior) for team in teams),
        ]
        design = np.zeros((len(pairings), len(columns)))
        known = np.zeros(len(pairings))
        for row, (terms, _) in enumerate(pairings):
            for key, sign in terms:
                if key in columns:
                    design[row, columns[key]] += sign
                else:
                    known[row] += sign * self.ratings.get(key, 0.0)
        points, games = np.array([score for _, score in pairings]).T
        fitted, _ = ratings.fit(design, points, games, known)
        self.ratings |= zip(free, fitted.tolist(), strict=False)

    def state_dict(self) -> dict[str, Any]:
        scores = [[*ours, *theirs, team, *score] for (ours, theirs, team), score in self._scores.items()]
        rated = [[*snapshot, rating] for snapshot, rating in self.ratings.items()]
        return {"games": self.games, "scores": scores, "ratings": rated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.games = state["games"]
        self.ratings = {(name, number): rating for name, number, rating in state["ratings"]}
        self._scores.clear()
        for name, number, rival, rival_number, team, *score in state["scores"]:
            self._scores[(name, number), (rival, rival_number), team] = score
