"""However long a worker or its player takes to start, it plays with the weights of that moment."""

import contextlib
import threading
from concurrent.futures import Future

import pytest

from helpers import make_trainer, wait_until
from rltrain import Env, EnvContext, Tick
from rltrain.envs.pool import EnvPool
from rltrain.play.messages import ActingPolicy, Task
from rltrain.play.sampler import LocalSampler
from rltrain.workers.background import BackgroundSampler
from rltrain.workers.supervisor import Supervisor
from rltrain.workers.worker import Worker
from rltrain_mocks import mock_spec, mock_steps


class Gated(Env):
    """Its tick of that number, counted from 0, waits until `gate` is set."""

    def __init__(self, slow_tick=None):
        super().__init__("", EnvContext())
        self.specs = {"Toy": mock_spec()}
        self.is_at_gate = threading.Event()
        self.gate = threading.Event()
        self._slow_tick = slow_tick
        self._ticks = 0

    def reset(self):
        if self._ticks == self._slow_tick:
            self.is_at_gate.set()
            assert self.gate.wait(60)
        self._ticks += 1
        return Tick({"Toy": mock_steps(self.specs["Toy"], 4)})

    def step(self, actions):
        return self.reset()


class SlowHost:
    """A host, and the connection to its worker, which reads its first message only at `boot`."""

    device = None
    place = ""

    def __init__(self):
        self._worker = Worker(b"")
        self._first = None

    def start(self, setup):
        return self

    def exchange(self, broadcast):
        future = Future()
        if self._first:
            future.set_result(self._worker.exchange(broadcast))
        else:
            self._first = future, broadcast
        return future

    def boot(self):
        future, broadcast = self._first
        future.set_result(self._worker.exchange(broadcast))

    def close(self, politely=True):
        self._worker.close()


def sampler_of(env):
    return LocalSampler(EnvPool(lambda context: env, [EnvContext()], lambda env, name: name))


def after(updates, policy):
    return {"Toy": ActingPolicy(policy, updates, updates=updates, backlog=40)}


def test_a_worker_that_is_slow_to_start_plays_with_the_newest_weights(mocker):
    mocker.patch("rltrain.workers.worker.logging")
    mocker.patch.object(Worker, "_start", lambda self: sampler_of(Gated()))
    policy = make_trainer("ppo").policy
    host = SlowHost()
    with contextlib.closing(Supervisor(host, lambda context: b"", [EnvContext()], shares=1)) as supervisor:
        supervisor.collect(after(1, policy), Task())
        host.boot()
        blocks = wait_until(lambda: supervisor.collect(after(50, policy), Task()).blocks)
    assert {block.updates for block in blocks} == {50}


@pytest.mark.parametrize("slow_tick", [0, 3])
def test_a_tick_that_is_slow_to_come_is_played_with_the_newest_weights(slow_tick):
    policy = make_trainer("ppo").policy
    env = Gated(slow_tick)
    with contextlib.closing(BackgroundSampler(sampler_of(env))) as sampler:
        sampler.collect(after(1, policy), Task())
        assert env.is_at_gate.wait(60)
        sampler.collect(after(50, policy), Task())
        env.gate.set()
        blocks = wait_until(lambda: sampler.collect(after(50, policy), Task()).blocks)
    assert {block.updates for block in blocks} == {50}
