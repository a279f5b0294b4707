"""When the supervisor replaces a worker, with scripted answers in place of processes."""

from concurrent.futures import Future

import pytest

from rltrain import EnvContext
from rltrain.errors import EnvError
from rltrain.play.messages import NewBehavior, Rollout, Task
from rltrain.workers.supervisor import Supervisor
from rltrain.workers.worker import pack_answer
from rltrain_mocks import mock_spec


class Scripted:
    """A host, and the connection to each of its workers. Once `answers` are used up, the worker has died."""

    device = None
    place = ""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.starts = 0

    def start(self, setup):
        self.starts += 1
        return self

    def exchange(self, broadcast):
        future = Future()
        if self.answers:
            future.set_result(pack_answer(self.answers.pop(0)))
        else:
            future.set_exception(EOFError())
        return future

    def explain(self, error):
        return "died"

    def close(self, politely=True):
        pass


def supervise(host):
    return Supervisor(host, lambda context: b"", [EnvContext()], shares=1)


def test_a_worker_that_dies_before_any_env_has_started_ends_the_run():
    with pytest.raises(EnvError, match="Worker 0 died"):
        supervise(host := Scripted()).collect({}, Task())
    assert host.starts == 1


def test_a_worker_that_dies_between_its_first_observation_and_its_first_steps_is_replaced():
    host = Scripted(Rollout(new_behaviors={"Toy": NewBehavior(mock_spec())}))
    supervisor = supervise(host)
    for _ in range(2):
        supervisor.collect({}, Task())
    assert host.starts == 2


@pytest.mark.parametrize("is_waiting", [True, False])
def test_a_worker_without_steps_is_kept_only_while_it_waits_for_the_editor(mocker, is_waiting):
    clock = mocker.patch("rltrain.workers.supervisor.time").monotonic
    host = Scripted(Rollout(new_behaviors={"Toy": NewBehavior(mock_spec())}), *[Rollout(is_waiting=is_waiting)] * 2)
    supervisor = supervise(host)
    for seconds in (1, 2, 3600):
        clock.return_value = seconds
        supervisor.collect({}, Task())
    assert host.starts == (1 if is_waiting else 2)
