"""Scenes with the sizes, rewards and episode limits of Unity's PushBlock, Pyramids and Hallway.

Each goal is the benchmark mean reward in Unity's docs. Stored step counts depend on every number in these files.
"""

from rltrain_mocks.player.large import blocks, hallway, pyramids
from rltrain_mocks.player.large.arena import Arena

LARGE_SCENES: dict[str, type[Arena]] = {
    "blocks": blocks.Blocks,
    "pyramids": pyramids.Pyramids,
    "hallway": hallway.Hallway,
}
