"""A stand-in for a Unity build: a real process and gRPC client that behaves as Unity's C# side does.

It shares only the message classes with rltrain, so that it can catch rltrain's mistakes.
"""

import rltrain  # noqa: F401 - lets the message classes load on a current protobuf
