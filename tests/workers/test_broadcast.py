"""How weights reach the workers."""

import pickle

import torch

from helpers import fill, make_trainer
from rltrain.play.messages import ActingPolicy, Task
from rltrain.run.behavior import Behavior
from rltrain.workers.broadcast import WeightReceiver, WeightSender


class Listener:
    def __init__(self, sender):
        self._sender = sender
        self._receiver = WeightReceiver()
        self._edition = 0

    def catch_up(self):
        broadcast = pickle.loads(pickle.dumps(self._sender.pack(self._edition)))
        self._edition = self._sender.version
        self.acting = self._receiver.unpack(broadcast)[0]["Toy"]
        return broadcast


def test_a_broadcast_holds_only_what_has_changed_and_is_written_in_place():
    policy = make_trainer("ppo").policy
    sender = WeightSender(shares=4)
    listener = Listener(sender)

    def send(revision):
        sender.note({"Toy": ActingPolicy(policy, revision, backlog=100)}, Task())
        return listener.catch_up()

    send(0)
    first = listener.acting
    unchanged = send(0)
    assert unchanged.policies == {}
    assert unchanged.weights == {}
    assert first.backlog == 25
    policy.body.hidden.layers[0].bias.data += 1
    changed = send(1)
    assert changed.policies == {}
    assert len(changed.weights["Toy", False]) == 1
    assert listener.acting.policy is first.policy
    torch.testing.assert_close(first.policy.state_dict(), policy.state_dict(), rtol=0, atol=0)


def test_between_updates_only_the_normalizer_travels_and_a_slow_worker_misses_nothing():
    trainer = make_trainer("ppo", network_settings={"normalize": True})
    names = list(trainer.policy.state_dict())
    sender = WeightSender()
    quick = Listener(sender)
    slow = Listener(sender)

    def send():
        sender.note({"Toy": ActingPolicy(trainer.policy, Behavior("Toy", trainer).revision)}, Task())
        return {names[place] for place in quick.catch_up().weights.get(("Toy", False), ())}

    send()
    slow.catch_up()
    fill(trainer, 70).update()
    assert send() >= {name for name, _ in trainer.policy.named_parameters()}
    fill(trainer, 70)
    moving = {name for name in names if ".moments." in name or name.endswith("gates.0.count")}
    assert send() - {"progress"} == moving
    slow.catch_up()
    for listener in (quick, slow):
        torch.testing.assert_close(listener.acting.policy.state_dict(), trainer.policy.state_dict(), rtol=0, atol=0)
