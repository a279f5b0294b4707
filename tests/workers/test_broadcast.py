"""How weights reach the workers."""

import pickle

import torch

from helpers import make_trainer
from rltrain.play.task import ActingPolicy, Task
from rltrain.workers.broadcast import WeightReceiver, WeightSender


def test_a_broadcast_holds_only_what_has_changed_and_is_written_in_place():
    policy = make_trainer("ppo").policy
    sender = WeightSender(shares=4)
    receiver = WeightReceiver()

    def send(revision):
        broadcast = pickle.loads(
            pickle.dumps(sender.pack({"Toy": ActingPolicy(policy, revision, backlog=100)}, Task()))
        )
        return broadcast, receiver.unpack(broadcast)[0]["Toy"]

    _, first = send(0)
    unchanged, _ = send(0)
    assert unchanged.policies == {}
    assert unchanged.weights == {}
    assert first.backlog == 25
    policy.body.hidden.layers[0].bias.data += 1
    changed, second = send(1)
    assert changed.policies == {}
    assert second.policy == first.policy
    torch.testing.assert_close(second.policy.state_dict(), policy.state_dict())
