"""Describes a trainer's networks to the user, and lists the network settings that have no effect."""

from collections.abc import Iterator

from torch import nn

from rltrain.algorithms.base.off_policy import OffPolicyTrainer
from rltrain.algorithms.base.on_policy import OnPolicyTrainer
from rltrain.algorithms.base.state import parts_of
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.settings import NetworkSettings
from rltrain.experience.replay import ReplayBuffer
from rltrain.networks.critics import Critic
from rltrain.networks.layers import GoalConditionedMLP
from rltrain.networks.policy import Policy
from rltrain.networks.sensors import key_of


def overview_of(trainer: Trainer) -> str:
    text = f"with {trainer.config.trainer_type} on {trainer.device}. "
    text += f"Sensors: {', '.join(map(str, trainer.spec.observations))}. Actions: {trainer.spec.actions}."
    if isinstance(buffer := trainer.buffer, ReplayBuffer):
        text += f" The replay buffer will grow to {buffer.row_bytes * buffer.capacity / 2**20:,.0f} MiB."
    return text


def networks_of(trainer: Trainer) -> str:
    policy = trainer.policy
    layers = f"{policy.settings.widths} with {policy.activation_under(policy.settings)}"
    lines = [f"policy: hidden layers {layers}, {_weights(policy):,} weights in all"]
    lines += [
        f"critic: hidden layers {each.hidden_widths} with {each.activation_name}" for each in _critics(trainer)[:1]
    ]
    keys = [key_of(policy.spec, index) for index in range(len(policy.spec.observations))]
    lines += [f"sensor {key}: {_reading(policy, index)}" for index, key in enumerate(keys)]
    if isinstance(hidden := getattr(policy.body, "hidden", None), GoalConditionedMLP):
        share = (_weights(hidden.goal) + _weights(hidden.to_weights)) / _weights(policy)
        lines.append(f"The goal's hypernetwork has {share:.0%} of the weights. kind: vector does without it.")
    lines.append("To change these, set layer_sizes, activation, critic or sensors.NAME.kind under network_settings.")
    return "".join(f"\n  {line}" for line in lines)


def unfollowed_settings(trainer: Trainer) -> Iterator[str]:
    config = trainer.config
    network = config.network_settings
    if network.critic and not _critics(trainer):
        yield f"network_settings.critic has no effect, as {config.trainer_type} has no separate critic here."
    has_smoothing_loss = isinstance(trainer, OnPolicyTrainer | OffPolicyTrainer) and trainer.smooths_actions
    if network.action_smoothing and not trainer.spec.actions.continuous:
        yield "action_smoothing has no effect, as it is for continuous actions."
    elif network.action_smoothing and not has_smoothing_loss:
        yield (
            f"{config.trainer_type} does not learn smooth actions, so action_smoothing only turns off the model's "
            "sampling noise. Use --auto, ppo, poca or sac."
        )
    for name, signal in config.reward_signals.items():
        if signal.network_settings.critic:
            yield f"reward_signals.{name}.network_settings.critic has no effect. It belongs in the behavior's own."
    defaults = NetworkSettings()
    if network.layer_sizes and network.num_layers not in (defaults.num_layers, len(network.layer_sizes)):
        yield "num_layers has no effect, as layer_sizes overrides it."
    has_other_width = network.layer_sizes and network.hidden_units not in (defaults.hidden_units, *network.layer_sizes)
    if has_other_width and not trainer.policy.body.senses.images:
        yield "hidden_units has no effect, as layer_sizes overrides it."
    for key, sensor in (network.sensors or {}).items():
        if sensor.kind == "goal" and not _is_conditioned(trainer.policy):
            yield (
                f"sensors.{key} is read as any other sensor, as a goal needs goal_conditioning_type: hyper, "
                "and a trainer that follows it, such as ppo or sac."
            )


def _reading(policy: Policy, index: int) -> str:
    senses = policy.body.senses
    sensor = senses.spec.observations[index]
    if not all(sensor.shape):
        return "left out"
    encoder = f", through the encoder {senses.encoder_names[index]}" if sensor.kind == "image" else ""
    is_goal = sensor.is_goal and sensor.kind != "entities" and _is_conditioned(policy)
    return f"{'goal ' * is_goal}{sensor.kind} {list(sensor.shape)}{encoder}"


def _is_conditioned(policy: Policy) -> bool:
    return isinstance(getattr(policy.body, "hidden", None), GoalConditionedMLP)


def _critics(trainer: Trainer) -> list[Critic]:
    """Returns the trainer's critics, except those that share the policy's hidden layers."""
    modules = (each for part in parts_of(trainer).values() if isinstance(part, nn.Module) for each in part.modules())
    return [each for each in modules if isinstance(each, Critic) and each.hidden_widths]


def _weights(network: nn.Module) -> int:
    return sum(each.numel() for each in network.parameters())
