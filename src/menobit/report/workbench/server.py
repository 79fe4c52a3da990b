"""A single-user HTTP server on the loopback interface. It streams each view as JSON lines."""

import gc
import json
import socket
import threading
import webbrowser
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, request, send_file
from greenlet import getcurrent, greenlet
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server

from menobit.errors import MenobitError
from menobit.report.pages import ASSET_PATHS, render_page
from menobit.report.workbench import model_view, vector_view
from menobit.report.workbench.controls import NUMBER_TYPES, ControlError, Controls
from menobit.report.workbench.layers import LayerAnalyzer
from menobit.report.workbench.messages import MessageWriter

MAX_REQUEST_BYTES = 2_000_000
_LOOPBACK = "127.0.0.1"
_HEADERS = {
    # Plotly sets styles inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_TEMPLATE_VALUES = vector_view.TEMPLATE_VALUES | {
    "number_types": NUMBER_TYPES,
    "activations": model_view.ACTIVATIONS,
    "max_bytes": MAX_REQUEST_BYTES,
}

type ViewRenderer = Callable[[Controls, MessageWriter], None]


def explore(
    model: str | Path | None = None,
    *,
    port: int = 0,
    browser: bool = True,
    announce: Callable[[str], object] = print,
    **source: Any,
) -> None:
    """Serve the workbench until interrupted, and pass its URL to `announce`.

    The options are those of `menobit explore`. `port=0` selects any free port.
    """
    with create_server(None if model is None else LayerAnalyzer(model, **source), port) as server:
        announce(url := f"http://{_LOOPBACK}:{server.port}/{'' if model is None else 'model'}")
        if browser:  # opening a text-mode browser blocks until it exits
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        gc.freeze()  # a collection over all of torch's objects could stall a response
        server.serve_forever()


def create_server(analyzer: LayerAnalyzer | None, port: int = 0) -> BaseWSGIServer:
    try:  # Werkzeug would exit the process if it found the port in use
        listener = socket.create_server((_LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise MenobitError(f"Port {port} cannot be used: {error}. Try another --port.") from None
    with listener:
        options: dict[str, Any] = {"threaded": True, "request_handler": _QuietRequestHandler}
        return make_server(_LOOPBACK, port, _create_app(analyzer), fd=listener.fileno(), **options)


class _QuietRequestHandler(WSGIRequestHandler):
    disable_nagle_algorithm = True  # sends each line of a response immediately

    def log_request(self, *_: object) -> None:
        pass


def _create_app(analyzer: LayerAnalyzer | None) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config.update(TRUSTED_HOSTS=[_LOOPBACK, "localhost"], MAX_CONTENT_LENGTH=MAX_REQUEST_BYTES)
    renderers: dict[str, ViewRenderer] = {"vector": vector_view.render_view}
    if analyzer:
        renderers["model"] = partial(model_view.render_view, analyzer)

    @app.before_request
    def check_origin() -> None:
        if request.origin not in (None, f"http://{request.host}"):
            abort(403)

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.get("/", defaults={"view": "vector"})
    @app.get("/model", defaults={"view": "model"})
    def get_page(view: str) -> str:
        return render_page(view, view=view, analyzer=analyzer, **_TEMPLATE_VALUES)

    @app.get("/static/<name>")
    def get_asset(name: str) -> Response:
        return send_file(ASSET_PATHS.get(name) or abort(404))

    @app.post("/render/<view>")
    def render_view(view: str) -> Response:
        render, values = renderers.get(view) or abort(404), request.get_json()
        if not isinstance(values, dict):
            abort(400)
        lines = _stream_view(view, render, Controls(values))
        return Response(lines, mimetype="application/x-ndjson")

    return app


def _stream_view(view: str, render: ViewRenderer, controls: Controls) -> Iterator[str]:
    """Run `render` in a greenlet that suspends at each message. Closing the stream cancels it."""
    writer = MessageWriter(view, getcurrent().switch)
    worker = greenlet(lambda: render(controls, writer))
    try:
        while message := worker.switch():
            yield json.dumps(message, allow_nan=False) + "\n"
        yield json.dumps({"finished": True}) + "\n"
    except MenobitError as error:
        control = {"control": error.control_name} if isinstance(error, ControlError) else {}
        yield json.dumps({"error": str(error), **control}) + "\n"
    finally:
        worker.throw()
