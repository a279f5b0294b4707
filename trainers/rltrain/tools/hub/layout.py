"""Which of a run's files are shared. They keep their places, as under `mlagents-push-to-hf`."""

import re
from collections.abc import Iterable

from rltrain.config.loading import CONFIGURATION

CARD = "README.md"
CONFIG_AS_JSON = "config.json"
STATUS = "run_logs/training_status.json"
TIMERS = "run_logs/timers.json"  # only pulled, as mlagents-learn writes its command line there

_ABOUT_THE_RUN = {CONFIGURATION, CARD, CONFIG_AS_JSON, STATUS, TIMERS}
# A name from the Hub becomes a path here, so it must not lead out of the folder on any system.
_OF_A_BEHAVIOR = re.compile(
    r"(?P<folder>[^./\\:][^/\\:]*)/"
    r"((checkpoint(\.spare)?|best|(?P=folder)-(?P<step>\d+))\.(?P<kind>pt|onnx|gif)"
    r"|events\.out\.tfevents\.[\w.-]+(?<!\.unfinished)(?<!\.earlier))"
)


def last_steps(names: Iterable[str]) -> dict[str, int]:
    """For the folder of each behavior with a checkpoint, the step of its last numbered one."""
    steps: dict[str, int] = {}
    for match in map(_OF_A_BEHAVIOR.fullmatch, sorted(names)):
        if match and match["kind"] == "pt":
            steps[match["folder"]] = max(steps.get(match["folder"], 0), int(match["step"] or 0))
    return steps


def shared(names: Iterable[str]) -> list[str]:
    """Of relative paths, those that a trainer wrote, less the replay and the players' logs."""
    names = sorted(names)
    at_the_top = _ABOUT_THE_RUN | {f"{folder}.onnx" for folder in last_steps(names)}
    return [name for name in names if name in at_the_top or _OF_A_BEHAVIOR.fullmatch(name)]
