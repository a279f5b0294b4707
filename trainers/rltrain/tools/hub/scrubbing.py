"""Takes the free text out of checkpoints, event files and the status, which repeat parts of a run's config."""

import io
import json
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.summary.writer.record_writer import RecordWriter

from rltrain.config.publishing import public
from rltrain.errors import UserError
from rltrain.store import checkpoint


def scrubbed(path: Path, included: Sequence[str]) -> bytes:
    """Return the file as it may be published. `included` is as for `public`."""
    if path.suffix == ".pt":
        return _checkpoint(path, included)
    if path.name.startswith("events."):
        return _events(path)
    return _status(path) if path.suffix == ".json" else path.read_bytes()


def _checkpoint(path: Path, included: Sequence[str]) -> bytes:
    data = checkpoint.read_data(path)
    behavior = data.get("behavior")
    included = [each.replace("default_settings", "behaviors.*", 1) for each in included]
    has_changed = False

    def scrub(state: dict[str, Any]) -> None:
        """A teacher's settings are stored too, further down."""
        nonlocal has_changed
        for key, item in state.items():
            if key == "settings" and isinstance(item, dict):
                kept, withheld = public({"behaviors": {behavior: item}}, included)
                state[key] = kept["behaviors"][behavior]
                has_changed |= bool(withheld)
            elif isinstance(item, dict):
                scrub(item)

    scrub(data)
    if not has_changed:
        return path.read_bytes()
    torch.save(data, file := io.BytesIO())
    return file.getvalue()


def _events(path: Path) -> bytes:
    """Without text summaries, in which mlagents-learn writes a behavior's settings."""
    records = RecordWriter(file := io.BytesIO())
    for event in LegacyEventFileLoader(str(path)).Load():
        if not any(value.tensor.string_val for value in event.summary.value):
            records.write(event.SerializeToString())
    return file.getvalue()


def _status(path: Path) -> bytes:
    """With each path cut down to the file's name."""

    def shortened(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shortened(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(shortened, value))
        return PureWindowsPath(value).name if isinstance(value, str) else value

    try:
        return json.dumps(shortened(json.loads(path.read_bytes())), indent=4).encode()
    except ValueError as error:
        raise UserError(f"{path} is damaged. Delete it, as the run works without it.") from error
