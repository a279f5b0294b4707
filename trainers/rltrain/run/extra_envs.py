"""The environments that a run opens besides training's, for evaluations, GIFs and self-play matches."""

import contextlib
import threading
from collections.abc import Iterator, Mapping

import attrs

from rltrain.envs.opening import is_env_object, split_prefix
from rltrain.errors import UserError
from rltrain.play.playback import can_start_envs, separate_sampler
from rltrain.play.sampler import LocalSampler
from rltrain.run.behavior import Behavior
from rltrain.run.plan import RunPlan


@attrs.define(eq=False)
class ExtraEnvs:
    """The environments for evaluations, GIFs and matches. They start on first use, and stay open until `close`."""

    plan: RunPlan
    stop: threading.Event
    training_players: int  # how many environments training uses, over all workers and ranks
    # The open samplers, keyed by whether their environments render.
    _open: dict[bool, tuple[LocalSampler, contextlib.ExitStack]] = attrs.Factory(dict)

    @property
    def can_start(self) -> bool:
        return can_start_envs(self.plan.config.env_settings) and not is_env_object(self.plan.env)

    @property
    def is_unity(self) -> bool:
        return split_prefix(self.plan.config.env_settings.env_path)[0] == "unity"

    def require(self) -> None:
        if not self.can_start:
            raise UserError("GIFs are recorded in environments of their own, so they need --env, and no --attach.")

    @contextlib.contextmanager
    def sampler(self, render: bool = False) -> Iterator[LocalSampler]:
        """Yield the extra environments' sampler. If the block raises, they are closed, to restart at the next use."""
        if render not in self._open:
            self._open[render] = self._start(render)
        try:
            yield self._open[render][0]
        except Exception:
            self._open.pop(render)[1].close()
            raise

    def training_ticks(self, ticks: Mapping[Behavior, float]) -> float:
        """Return how often one of training's envs has stepped, from each behavior's total over all workers."""
        return max(ticks.values(), default=0) * self.plan.config.env_settings.num_envs / self.training_players

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()

    def _start(self, render: bool) -> tuple[LocalSampler, contextlib.ExitStack]:
        self.require()
        plan = self.plan
        settings = plan.config.env_settings
        count = 1 if render or self.is_unity else settings.num_envs
        config = attrs.evolve(plan.config, env_settings=attrs.evolve(settings, num_envs=count, base_port=None))
        context = {"render": render, "side_channels": lambda index: plan.side_channels(self.training_players + index)}
        stack = contextlib.ExitStack()
        sampler = stack.enter_context(separate_sampler(config, plan.env, self.stop, **context))
        sampler.hold_fixed(plan.make_fixed)
        return sampler, stack
