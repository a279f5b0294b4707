"""Sends summaries to Weights & Biases. Its environment variables and files choose the project, mode and key."""

import os
from typing import Any

from rltrain import Summary
from rltrain.report.trackers.tracker import CLOSE_SECONDS, Tracker

STEP = "step"
SETTINGS = {
    "console": "off",  # do not upload the terminal's output or the command line, which may hold secrets
    "x_disable_meta": True,
    "disable_git": True,  # a remote's URL may hold a token
    "init_timeout": CLOSE_SECONDS / 2,  # otherwise an unreachable server delays Python's exit
    "finish_timeout": CLOSE_SECONDS / 2,
}


class WandbWriter(Tracker):
    """Logs to W&B. If the program has called `wandb.init` itself, as in a sweep, the summaries go to that run."""

    name = "wandb"

    def start(self, earlier_id: str | None) -> str:
        self._is_borrowed = self.library.run is not None
        self._prefix = f"{self.behavior}/" * self._is_borrowed
        self._run = self.library.run or self.library.init(
            id=earlier_id,
            resume="allow" if earlier_id else None,
            project=os.environ.get("WANDB_PROJECT", "rltrain"),
            group=os.environ.get("WANDB_RUN_GROUP", self.run_id),
            name=f"{self.run_id}/{self.behavior}",
            reinit="create_new",  # a separate run for each behavior, without setting `wandb.run`
            settings=SETTINGS,
        )
        # Plot against rltrain's own step. W&B's built-in step cannot decrease, as it must when an earlier checkpoint
        # resumes.
        self._run.define_metric(f"{self._prefix}*", step_metric=self._prefix + STEP)
        return "" if self._is_borrowed else self._run.id

    def send_settings(self, settings: dict[str, Any]) -> None:
        self._run.config.update({self._prefix + key: value for key, value in settings.items()}, allow_val_change=True)

    def send(self, summary: Summary) -> None:
        histograms = {f"{tag}_hist": self.library.Histogram(values) for tag, values in summary.histograms.items()}
        values = summary.scalars | histograms | {STEP: summary.step}
        self._run.log({self._prefix + tag: value for tag, value in values.items()})

    def finish(self) -> None:
        if not self._is_borrowed:
            self._run.finish()
