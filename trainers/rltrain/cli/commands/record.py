"""Record a run's model as it plays, as a .demo or a .gif."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rltrain.cli import flags
from rltrain.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_playing_flags(parser, episodes=None)
    parser.add_argument("--out", type=Path, required=True, help="FILE.demo or FILE.gif")
    parser.add_argument("--behavior", help="the behavior to record, if the run has several")


def run(arguments: Namespace) -> None:
    from rltrain.demos import demo_file
    from rltrain.play.capture import record_episodes, record_gif
    from rltrain.store.files import write_for_user
    from rltrain.tools.trained import TrainedRun, only_behavior

    if (kind := arguments.out.suffix.lower()) not in (".demo", ".gif"):
        raise UserError(f"--out must end in .demo or .gif, and {arguments.out} does not.")
    trained = TrainedRun.open(arguments.run_dir, arguments.checkpoint)
    config = trained.config(flags.overrides_from(arguments))
    # Check --behavior now, so that a wrong name fails before any environment starts.
    if len(trained.models) > 1:
        only_behavior(arguments.behavior, trained.models)
    with trained.playback(config, None, not arguments.sample, render=kind == ".gif") as playback:
        behavior = only_behavior(arguments.behavior, playback.policies)
        if kind == ".gif":
            data = record_gif(playback, behavior, arguments.episodes or 1)
        else:
            data = demo_file.to_bytes(record_episodes(playback, behavior, arguments.episodes or 20))
    write_for_user(arguments.out, data)
    print(arguments.out)
