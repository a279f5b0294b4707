"""Draws the pictures of `rltrain explain` and `rltrain eval --sweep`, as PNG files."""

import contextlib
import importlib.util
import io
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.errors import how_to_install
from rltrain.play.evaluation import Score
from rltrain.store.files import write_for_user
from rltrain.tools.explanation import Episode
from rltrain.tools.plots import AUTHOR, unused_name

log = logging.getLogger(__name__)


def can_draw() -> bool:
    """Return whether Matplotlib is installed, and warn if it is not."""
    if not (found := importlib.util.find_spec("matplotlib")):
        log.warning("The plots are left out, as they need Matplotlib. %s", how_to_install("plot"))
    return bool(found)


def draw_episode(episode: Episode, path: Path) -> Path:
    """Draw an episode's vector observations, actions, rewards and values. Returns the file that was written."""
    with _panels(path := unused_name(path), 3 if episode.values is None else 4) as panels:
        seen, done, paid = panels[:3]
        seen.set_title(f"Episode {episode.number}, with a reward of {episode.reward:.4g}")
        seen.set_ylabel("Input (dark: its lowest value)")
        if episode.observations.size:
            values = episode.observations - episode.observations.min(axis=0)
            seen.imshow((values / values.max(axis=0).clip(min=1e-4)).T, aspect="auto", interpolation="none", vmax=1)
        lines = done.plot(episode.actions, marker=".", drawstyle="steps-mid")
        done.legend(lines, map(str, range(len(lines))), ncols=12, fontsize="x-small").set_in_layout(False)
        done.set_ylabel("Actions")
        paid.plot(episode.rewards, marker=".", label="Of the decision")
        paid.plot(np.cumsum(episode.rewards), label="So far")
        paid.set_ylabel("Reward")
        paid.legend()
        if episode.values is not None:
            panels[3].plot(episode.values, marker=".")
            panels[3].set_ylabel("The critic's value")
        panels[-1].set_xlabel("Decision")
    return path


def draw_sweep(key: str, scores: Mapping[str, Mapping[str, Score]], path: Path) -> Path:
    """Draw each behavior's score, with its interval, for each value of `key`. Returns the file that was written."""
    with _panels(path := unused_name(path), len(scores)) as panels:
        for axes, (name, own) in zip(panels, scores.items(), strict=True):
            means, intervals = zip(*((each.mean, each.ci95) for each in own.values()), strict=True)
            axes.errorbar(list(own), means, intervals, marker="o", capsize=4)
            axes.set(title=name, xlabel=key, ylabel="Reward")
    return path


@contextlib.contextmanager
def _panels(path: Path, count: int) -> Iterator[Any]:
    """Yield `count` axes, one above the other, and then write them to `path`."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(8, 2 + 2 * count), layout="constrained")
        yield figure.subplots(count, sharex=True, squeeze=False)[:, 0]
        figure.savefig(file := io.BytesIO(), format="png", metadata={"Software": AUTHOR})
    write_for_user(path, file.getvalue())
