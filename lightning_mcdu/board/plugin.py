"""The entry point that TensorBoard loads: the tab's metadata and its HTTP routes."""

import json
import logging
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any
lazy from wsgiref.types import WSGIApplication

from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug import Request, Response
lazy from tensorboard.backend.event_processing.data_ingester import _parse_event_files_spec

from lightning_mcdu.errors import MCDropoutError, describe_error
lazy from lightning_mcdu.board.api import Api
lazy from lightning_mcdu.board.query import Query

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_CONTENT_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript"}
_JSON_ROUTES = {
    "/sets": "list_datasets",
    "/validations": "list_validations",
    "/overview": "get_overview",
    "/samples": "list_samples",
    "/sample": "get_sample",
}

_log = logging.getLogger(__name__)

Handler = Callable[[Request], Response]


class UncertaintyPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    """The Uncertainty tab. The code that reads exports is imported at the first request.

    Args:
        context: TensorBoard's ``TBContext``, which names the log directory.
    """

    plugin_name = "uncertainty"

    def __init__(self, context: Any) -> None:
        self._context = context

    @cached_property
    def _api(self) -> Api:
        if self._context.logdir:
            return Api({"": self._context.logdir})
        names_by_path = _parse_event_files_spec(self._context.flags.logdir_spec or None)
        return Api({name or path: path for path, name in names_by_path.items()})

    def frontend_metadata(self) -> Any:
        """Return the tab's name and script. The page polls for itself, so TensorBoard's reload is off."""
        return base_plugin.FrontendMetadata(
            es_module_path="/static/index.js", tab_name="Uncertainty", disable_reload=True
        )

    def is_active(self) -> bool:
        """Return whether to show the tab. Otherwise TensorBoard lists it as inactive."""
        return self._api.catalog.may_have_exports()

    def get_plugin_apps(self) -> dict[str, WSGIApplication]:
        """Return the application of each route. Each static file has its own, so no request names a path."""
        handlers: dict[str, Handler] = {route: partial(self._serve_json, name) for route, name in _JSON_ROUTES.items()}
        handlers["/sheet.csv"] = self._serve_sheet
        for path in _STATIC_DIRECTORY.iterdir():
            handlers[f"/static/{path.name}"] = partial(_serve_static_file, path)
        return {route: Request.application(partial(_handle_errors, handler)) for route, handler in handlers.items()}

    def _serve_json(self, method_name: str, request: Request) -> Response:
        return _respond_with_json(request, getattr(self._api, method_name)(Query(request.args)))

    def _serve_sheet(self, request: Request) -> Response:
        headers = [("Content-Disposition", 'attachment; filename="selection.csv"')]
        return _respond(request, self._api.render_sheet(Query(request.args)), "text/csv", headers=headers)


def _serve_static_file(path: Path, request: Request) -> Response:
    return _respond(request, path.read_bytes(), _CONTENT_TYPES[path.suffix])


def _handle_errors(handler: Handler, request: Request) -> Response:
    """Convert any exception to a message that the page shows."""
    try:
        return handler(request)
    except (MCDropoutError, OSError) as error:
        message = str(error)
        status = 422
    except Exception as error:
        _log.exception("The request %s failed.", request.full_path)
        message = f"The request failed ({describe_error(error)}). TensorBoard's log has the traceback."
        status = 500
    return _respond_with_json(request, {"error": message}, status)


def _respond_with_json(request: Request, value: object, status: int = 200) -> Response:
    return _respond(request, json.dumps(value, allow_nan=False).encode(), "application/json", code=status)


def _respond(request: Request, content: bytes, content_type: str, **options: Any) -> Response:
    response: Response = http_util.Respond(request, content, content_type, **options)
    return response
