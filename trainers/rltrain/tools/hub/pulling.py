"""Fetches a run into a folder of its own."""

import functools
import tempfile
from pathlib import Path

from rltrain.config import trust
from rltrain.errors import UserError
from rltrain.store.files import patiently
from rltrain.tools.hub import layout
from rltrain.tools.hub.client import hub_for


def pull(repo_id: str, run_dir: Path, revision: str | None) -> None:
    """The folder appears whole, or not at all."""
    if run_dir.exists():
        raise UserError(f"{run_dir} exists, and a pull replaces nothing. Choose another --run-id, or delete it.")
    with hub_for(repo_id) as hub:
        model = hub.model_info(repo_id, revision=revision)
        names = layout.shared(file.rfilename for file in model.siblings or ())
        if not layout.last_steps(names):
            raise UserError(f"{repo_id} holds no checkpoint of rltrain or ML-Agents. Check the name.")
        run_dir.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".pull-", dir=run_dir.parent, ignore_cleanup_errors=True) as scratch:
            draft = Path(scratch, "run")
            for name in names:
                fetched = hub.hf_hub_download(repo_id, name, revision=model.sha, local_dir=Path(scratch, "download"))
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                patiently(functools.partial(Path(fetched).rename, draft / name))
            trust.mark_as_pulled(run_dir)
            patiently(lambda: draft.rename(run_dir))
