"""A reinforcement-learning trainer for Unity ML-Agents, Gymnasium and PettingZoo.

The names in `__init__.pyi` are the public API, and stay working from release to release. They load on
first use, so that `import rltrain` does not import torch.
"""

import lazy_loader

from rltrain.envs.unity import protobuf_hook

protobuf_hook.install()
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
