"""Makes a stand-in player time out as soon as it hangs. No time passes for the other players."""

import contextlib

from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel

from helpers import RUN
from rltrain.envs.unity.connection import Connection
from rltrain_mocks.player.channels import ECHO

hung = []  # the connection to the player that hangs, once it does


def player_log(index=0):
    return (RUN / f"run_logs/Player-{index}.log").read_text()


def has_logged(text, index=0):
    with contextlib.suppress(FileNotFoundError):
        return text in player_log(index)
    return False


@property
def silent_seconds(connection):
    if not hung and has_logged("fault: hang", connection.context.index):
        hung.append(connection)
    return 3600 * (connection in hung)


def channel():
    """Name this in `env_settings.side_channels`. It then runs where the connection is, which may be a worker."""
    Connection._silent_seconds = silent_seconds
    return RawBytesChannel(ECHO)
