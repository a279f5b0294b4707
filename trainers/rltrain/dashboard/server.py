"""Serves the page on loopback. Every request for the run's data needs the token from the printed URL."""

import contextlib
import logging
import math
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

from rltrain.dashboard.board import COMMANDS, Board
from rltrain.errors import RltrainError, UserError, how_to_install
from rltrain.report.page import render

try:
    import flask
    from werkzeug.serving import make_server
except ImportError as error:
    raise UserError(f"--dashboard needs Flask. {how_to_install('dashboard')}") from error

POLICY = "frame-ancestors 'none'"  # the page itself states the rest of its content security policy
CLOSING_SECONDS = 1.0
HOLD_SECONDS = 20  # how long a request to /api/ending waits for the run to end


@contextlib.contextmanager
def serving(board: Board, port: int) -> Iterator[str]:
    """Run the server, and yield the page's URL. If `port` is 0, a free port is used."""
    token = secrets.token_urlsafe(16)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    try:
        server = make_server("127.0.0.1", port, _app(board, token), threaded=True)
    except (OSError, SystemExit) as error:  # Werkzeug exits when the port is taken
        raise RltrainError(f"The dashboard cannot listen on port {port}. Choose another, or leave it out.") from error
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}/#{token}"
    finally:
        if math.isfinite(board.last_visit):  # lets an open page see how the run has ended
            time.sleep(CLOSING_SECONDS)
        server.shutdown()
        server.server_close()


def _app(board: Board, token: str) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]  # protects against DNS rebinding

    @app.before_request
    def require_token() -> None:
        given = flask.request.headers.get("X-Token", "")
        if flask.request.path.startswith("/api/") and not secrets.compare_digest(given.encode(), token.encode()):
            flask.abort(403)

    @app.after_request
    def add_security_headers(response: flask.Response) -> flask.Response:
        response.headers.update({"Content-Security-Policy": POLICY, "X-Content-Type-Options": "nosniff"})
        return response

    @app.get("/")
    def page() -> Any:
        return render()

    @app.get("/api/state")
    def state() -> Any:
        board.last_visit = time.monotonic()
        return board.state()

    @app.get("/api/ending")
    def ending() -> Any:
        board.has_ended.wait(HOLD_SECONDS)
        return board.state()

    @app.get("/api/frame/<int:place>")
    def frame(place: int) -> Any:
        return flask.Response(board.frames.get(place) or flask.abort(404), mimetype="image/png")

    @app.get("/api/gif/<int:number>")
    def gif(number: int) -> Any:
        if number >= len(board.gifs) or not board.gifs[number].path.is_file():
            flask.abort(404)
        return flask.send_file(board.gifs[number].path.absolute())

    @app.post(f"/api/<any({','.join(map(repr, COMMANDS))}):name>")
    def command(name: str) -> Any:
        board.submit(name)
        return "", 202

    return app
