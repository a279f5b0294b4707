"""Scenes with groups, after Unity's SoccerTwos, PushBlockCollab and DungeonEscape. All agents see by rays."""

from rltrain_mocks.player.crews import escape, haul, soccer
from rltrain_mocks.player.crews.floor import Floor

CREW_SCENES: dict[str, type[Floor]] = {"soccer": soccer.Soccer, "haul": haul.Haul, "escape": escape.Escape}
