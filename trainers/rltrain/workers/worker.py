"""The code that runs inside a worker, whether it is a local process or a Ray actor. Messages are plain pickles."""

import logging
import pickle
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from logging.handlers import BufferingHandler
from typing import Any

import attrs
import cloudpickle
import gymnasium
import torch

from rltrain.algorithms.base import hardware
from rltrain.config.settings import Config
from rltrain.envs.base import EnvContext, Stopped
from rltrain.envs.opening import EnvSource, open_envs
from rltrain.errors import RltrainError, UserError, show_messages
from rltrain.play.messages import MakeFixed, Rollout
from rltrain.play.sampler import LocalSampler
from rltrain.workers.asynchronous import LearningSampler
from rltrain.workers.background import BackgroundSampler
from rltrain.workers.joining import join

EXCHANGE_SECONDS = 0.1  # how long steps accumulate between two exchanges, each of which takes a millisecond or more


def pack_setup(
    config: Config, env: EnvSource, context: EnvContext, learns: bool, make_fixed: MakeFixed | None
) -> bytes:
    fields = attrs.asdict(context, recurse=False, filter=lambda field, _: field.name not in ("stop", "wake"))
    # The caller's script may have registered the env, and a worker does not run that script.
    gym_name = (config.env_settings.env_path or "").removeprefix("gym:").partition("-v")[0]
    registered = {key: spec for key, spec in gymnasium.registry.items() if key.partition("-v")[0] == gym_name}
    contents = cloudpickle.dumps((config, env, fields, learns, make_fixed, registered))
    return pickle.dumps((metadata.version("rltrain"), contents))


def pack_answer(answer: Rollout | Exception, messages: Sequence[tuple[int, str]] = ()) -> bytes:
    """Pickle a worker's answer. Its blocks are packed by `join`, unless the worker has learned from them itself."""
    joined = []
    if isinstance(answer, Rollout) and not any(block.learned for block in answer.blocks):
        joined = join(answer.blocks)
        answer = attrs.evolve(answer, blocks=[])
    return pickle.dumps((messages, answer, joined))


class Worker:
    """Steps envs on a thread. Between two calls of `exchange`, it collects as many steps as it may be ahead."""

    def __init__(self, setup: bytes) -> None:
        self._setup = setup
        self._messages = BufferingHandler(capacity=sys.maxsize)
        logger = logging.getLogger("rltrain")
        logger.addHandler(self._messages)
        logger.propagate = False
        self._sampler: BackgroundSampler | None = None

    def exchange(self, broadcast: bytes) -> bytes:
        """Apply a pickled `Broadcast`. Returns the new steps or the error that stopped them, and new log messages."""
        answer: Rollout | Exception
        try:
            self._sampler = self._sampler or BackgroundSampler(self._start())
            answer = self._sampler.exchange(_unpickled(broadcast), EXCHANGE_SECONDS)
        except (RltrainError, Stopped) as error:
            answer = error
        except (Exception, SystemExit):  # sent as text, as the learner may be unable to unpickle the exception
            answer = RltrainError(f"A worker failed:\n{traceback.format_exc()}")
        records = self._messages.buffer
        self._messages.buffer = []
        return pack_answer(answer, [(each.levelno, each.getMessage()) for each in records])

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()

    def _start(self) -> LocalSampler:
        version, contents = pickle.loads(self._setup)
        if version != (own := metadata.version("rltrain")):
            raise UserError(f"The worker has rltrain {own}, and the learner has {version}. Install the same on both.")
        config, env, fields, learns, make_fixed, registered = _unpickled(contents)
        gymnasium.registry.update(registered)
        show_messages(config.debug)
        hardware.tune_this_thread()
        torch.manual_seed(fields["seed"])
        envs = open_envs(config, env, EnvContext(**fields))
        envs.reports_waiting = True
        sampler = LearningSampler(envs, config, fields["seed"]) if learns else LocalSampler(envs)
        sampler.hold_fixed(make_fixed)
        return sampler


def _unpickled(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except (ImportError, AttributeError) as error:
        raise UserError(f"{error}. Install the learner's plugins and packages there too.") from error
