"""Publish a run on the Hugging Face Hub."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, help="a folder of rltrain or mlagents-learn")
    parser.add_argument("repo_id", help="the model on the Hub, as user/name; it is created if needed")
    parser.add_argument("--private", action="store_true", help="keep the model private; fails if it is already public")
    parser.add_argument("--commit-message", metavar="TEXT", help="the message of the commit on the Hub")
    parser.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="KEY",
        help="publish this setting's free text too, as in env_settings.env_kwargs",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the files and the config, and send nothing")


def run(arguments: Namespace) -> None:
    from rltrain.config.loading import CONFIGURATION
    from rltrain.tools import hub

    files = hub.files_to_publish(arguments.run_dir, arguments.repo_id, arguments.include)
    if arguments.dry_run:
        print(files[CONFIGURATION].decode())
        for name, data in sorted(files.items()):
            print(f"{len(data):>13,}  {name}")
        return
    message = arguments.commit_message or "Push a run with rltrain"
    print(hub.push(files, arguments.repo_id, message, arguments.private))
