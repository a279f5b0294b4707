"""Builds the one page that is both the dashboard and `report.html`. It loads no other file."""

import base64
import hashlib
import json
import re
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

MARK = b'<meta name="generator" content="rltrain">'  # near the start of every page


def render(state: dict[str, Any] | None = None) -> str:
    """Return a report of `state`. Without one, the page asks the dashboard's server for the run's state."""
    static = resources.files("rltrain.report") / "static"
    html, style, script = ((static / name).read_text("utf-8") for name in ("index.html", "page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()  # no other script may run
    data = json.dumps(state).replace("<", r"\u003c")  # so that no name can close the element
    return Template(html).substitute(style=style, script=script, digest=digest, state=data)


def state_in(report: Path) -> dict[str, Any] | None:
    """Return the state that a report shows, or None if the file is missing or is not a report."""
    try:
        found = re.search(rb'id="state">(\{.*?\})</script>', report.read_bytes())
        return json.loads(found[1]) if found else None
    except (OSError, ValueError):
        return None
