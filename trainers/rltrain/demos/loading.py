"""From a `demo_path` to its recordings."""

from pathlib import Path

from rltrain.demos import demo_file, minari_dataset
from rltrain.demos.recording import Recording, widest_spec
from rltrain.errors import UserError


def read_recordings(path: str, image_order: str = "auto") -> list[Recording]:
    """From a `.demo` file, a folder of them, or `minari:DATASET_ID`."""
    if path.startswith("minari:"):
        return minari_dataset.read(path.removeprefix("minari:"))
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
