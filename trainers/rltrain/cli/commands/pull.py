"""Fetch a run from the Hugging Face Hub."""

from argparse import ArgumentParser, Namespace

from rltrain.config.loading import load_config, override


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("repo_id", help="the model on the Hub, as user/name")
    parser.add_argument("--run-id", metavar="ID", help="the name of the new run folder (the model's name)")
    parser.add_argument("--results-dir", default="results", metavar="DIR", help="the folder of all runs (results)")
    parser.add_argument("--revision", help="a branch, a tag or a commit (main)")


def run(arguments: Namespace) -> None:
    from rltrain.tools.hub import pull

    run_id = arguments.run_id or arguments.repo_id.rpartition("/")[2]
    place = [
        override("checkpoint_settings.run_id", run_id, "--run-id"),
        override("checkpoint_settings.results_dir", arguments.results_dir, "--results-dir"),
    ]
    run_dir = load_config({"stats_writers": []}, place).checkpoint_settings.run_dir
    pull(arguments.repo_id, run_dir, arguments.revision)
    print(run_dir)
