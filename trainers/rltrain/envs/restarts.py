"""How often one player or worker may be started anew."""

import logging
import time

from rltrain.config.settings import EnvSettings
from rltrain.envs.base import Rejoined
from rltrain.errors import EnvError

log = logging.getLogger(__name__)

SEEDS_PER_RESTART = 100_003


class RestartBudget:
    """Counts the restarts of one instance against the limits in the settings."""

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._times: list[float] = []  # of the restarts that count toward the limits
        self._count = 0  # of all restarts

    def spend(self, error: EnvError, outcome: str = "Restarting it.") -> None:
        """Count a restart, and log it. Raises `EnvError` if a limit is reached."""
        self._count += 1
        if isinstance(error, Rejoined) and not error.counts_as_restart:
            return
        settings = self._settings
        now = time.monotonic()
        recent = sum(now - then < settings.restarts_rate_limit_period_s for then in self._times)
        for count, limit, flag in (
            (len(self._times), settings.max_lifetime_restarts, "--max-lifetime-restarts"),
            (recent, settings.restarts_rate_limit_n, "--restarts-rate-limit-n"),
        ):
            if 0 <= limit <= count:
                raise EnvError(f"{error}\nIt is not restarted again, as {flag} is {limit}.") from error
        log.warning("%s\n%s Its unfinished steps are dropped.", error, outcome)
        self._times.append(now)

    def seed(self, first: int) -> int:
        """Return a new seed for each restart, so that the same crash does not repeat."""
        return (first + SEEDS_PER_RESTART * self._count) % 2**31
