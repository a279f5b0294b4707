"""The settings of each built-in reward signal.

These classes are apart from their signals so that a config can be checked without importing torch.
"""

import attrs

from rltrain.config.fields import FilePath, at_least
from rltrain.config.settings import RewardSignalSettings


@attrs.frozen
class CuriositySettings(RewardSignalSettings):
    """The keys of `reward_signals: curiosity`."""

    use_terminal_states: bool = False
    learning_rate: float = at_least(0, 3e-4)


@attrs.frozen
class RNDSettings(RewardSignalSettings):
    """The keys of `reward_signals: rnd`."""

    use_terminal_states: bool = False
    learning_rate: float = at_least(0, 1e-4)


@attrs.frozen
class GAILSettings(RewardSignalSettings):
    """The keys of `reward_signals: gail`."""

    demo_path: FilePath = attrs.field(kw_only=True)
    learning_rate: float = at_least(0, 3e-4)
    use_actions: bool = False
    use_vail: bool = False


# Each signal's `Settings`, by its key under `reward_signals:`.
BY_NAME = {"extrinsic": RewardSignalSettings, "curiosity": CuriositySettings, "rnd": RNDSettings, "gail": GAILSettings}
