"""Loads the recordings that a `demo_path` names."""

from pathlib import Path

import numpy as np

from rltrain.demos import demo_file
from rltrain.demos.demonstrations import Recording, widest_spec
from rltrain.errors import UserError, how_to_install
from rltrain.specs import Actions, Status, Steps


def read_recordings(path: str, image_order: str = "auto") -> list[Recording]:
    """Read a `.demo` file, a folder of such files, or the local Minari dataset `minari:DATASET_ID`."""
    if path.startswith("minari:"):
        return _read_minari(path.removeprefix("minari:"))
    place = Path(path).expanduser()
    if not place.exists():
        raise UserError(f"demo_path: {path} does not exist. A relative path starts from {Path.cwd()}.")
    files = [place]
    if place.is_dir():  # macOS leaves "._" files beside the real ones
        files = sorted(each for each in place.iterdir() if each.suffix.lower() == ".demo" and each.name[:2] != "._")
    if not files:
        raise UserError(f"demo_path: the folder {path} holds no .demo file.")
    recordings = [demo_file.read(file, image_order) for file in files]
    spec = widest_spec(recordings)
    for file, recording in zip(files, recordings, strict=True):
        if not recording.suits(spec):
            table = recordings[0].spec.beside(recording.spec, (files[0].name, file.name))
            raise UserError(f"The demos in {path} are of different agents. Keep one kind to a folder.\n{table}")
    if not any((each.steps.status[:-1] == 0).any() for each in recordings):
        raise UserError(f"{path} holds no complete step. Record for longer.")
    return recordings


def _read_minari(dataset_id: str) -> list[Recording]:
    # Imported here, so that a Unity run does not wait for Gymnasium to load.
    from rltrain.envs.codec import ActionCodec, ObservationCodec, behavior_spec
    from rltrain.envs.gym import BEHAVIOR
    from rltrain.envs.spaces import with_usable_bounds

    try:
        import minari

        dataset = minari.load_dataset(dataset_id)
    except ImportError as error:
        raise UserError(f"This demo needs Minari ({error}). {how_to_install('minari')}") from error
    except (FileNotFoundError, ValueError) as error:
        raise UserError(
            f"The Minari dataset '{dataset_id}' cannot be loaded. Fetch it with 'minari download'. ({error})"
        ) from error

    observations = ObservationCodec(dataset.observation_space)
    actions = ActionCodec(with_usable_bounds(dataset.action_space))
    spec = behavior_spec(observations, actions)
    recordings = []
    for episode in dataset.iterate_episodes():
        count = len(episode) + 1  # with the final observation
        status = np.zeros(count, np.int8)
        status[-1] = Status.TERMINATED if episode.terminations[-1] else Status.TRUNCATED
        masks = observations.mask_in(episode.observations) if observations.holds_mask else [None] * count
        steps = Steps(
            np.zeros(count, np.int64),
            observations.from_batch(episode.observations, count),
            np.stack([actions.mask(each) for each in masks]),
            np.append(0, episode.rewards).astype(np.float32),
            status,
        )
        taken = actions.from_env(episode.actions, count - 1)
        padded = Actions(*(np.pad(column, [(0, 1), (0, 0)]) for column in taken))
        recordings.append(Recording(BEHAVIOR, spec, steps, padded))
    if not recordings:
        raise UserError(f"The Minari dataset '{dataset_id}' holds no episode.")
    return recordings
