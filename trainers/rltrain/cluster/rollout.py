"""What runs in a rollout worker, be that a process on this machine or a Ray actor.

Messages are plain pickles, so that both kinds carry the same bytes.
"""

import logging
import pickle
import sys
import traceback
from importlib import metadata
from logging.handlers import BufferingHandler
from typing import Any

import attrs
import cloudpickle
import torch

from rltrain.config.settings import Config
from rltrain.envs.base import EnvContext, Stopped
from rltrain.envs.opening import EnvSource, open_envs
from rltrain.errors import RltrainError, UserError
from rltrain.run import hardware
from rltrain.run.background import BackgroundCollector
from rltrain.run.collector import Collector, Report
from rltrain.run.messages import show_messages

PATIENCE_SECONDS = 0.1  # an exchange costs both sides a millisecond or more, so ticks are bundled


def pack_setup(config: Config, factory: EnvSource, context: EnvContext) -> bytes:
    plain = attrs.asdict(context, recurse=False, filter=lambda field, _: field.name not in ("stop", "wake"))
    return pickle.dumps((metadata.version("rltrain"), cloudpickle.dumps((config, factory, plain))))


def open_setup(setup: bytes) -> tuple[Config, Collector]:
    """Readies this process as a worker, and starts its environments."""
    version, contents = pickle.loads(setup)
    if version != (own := metadata.version("rltrain")):
        raise UserError(f"It has rltrain {own}, and the learner has {version}. Install the same on both.")
    config, factory, plain = _unpickled(contents)
    show_messages(config.debug)
    hardware.tune_this_thread()
    torch.manual_seed(plain["seed"])
    return config, Collector(open_envs(config, factory, EnvContext(**plain)))


def portable(error: BaseException) -> Exception:
    """As an error that the learner can unpickle and show."""
    if isinstance(error, RltrainError | Stopped):
        return error
    return RltrainError(f"A worker failed:\n{''.join(traceback.format_exception(error))}")


class RolloutWorker:
    """It plays on between exchanges, up to its share of the backlog."""

    def __init__(self, setup: bytes) -> None:
        self._setup = setup
        self._messages = BufferingHandler(capacity=sys.maxsize)
        logger = logging.getLogger("rltrain")
        logger.addHandler(self._messages)
        logger.propagate = False
        self._playing: BackgroundCollector | None = None

    def exchange(self, parcel: bytes) -> bytes:
        """For a `Parcel`: what was logged meanwhile, and a `Report` or the error that ended the playing."""
        answer: Report | Exception
        try:
            if self._playing is None:
                _, collector = open_setup(self._setup)
                self._playing = BackgroundCollector(collector)
            answer = self._playing.exchange(_unpickled(parcel), PATIENCE_SECONDS)
        except (Exception, SystemExit) as error:
            answer = portable(error)
        records, self._messages.buffer = self._messages.buffer, []
        return pickle.dumps(([(each.levelno, each.getMessage()) for each in records], answer))

    def close(self) -> None:
        if self._playing:
            self._playing.close()


def _unpickled(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except (ImportError, AttributeError) as error:
        raise UserError(f"{error}. Install the learner's plugins and packages there too.") from error
