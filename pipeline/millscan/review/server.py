"""The review server's Flask application, and its page and image routes."""

import math
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, cast
from urllib.parse import urlencode

import pyarrow.compute as pc
from flask import Flask, Response, abort, make_response, request, url_for
from flask.typing import RouteCallable
from pydantic import BaseModel, Field
from werkzeug.exceptions import HTTPException

from millscan.core.errors import ConfigError, MillscanError, UnreadableError
from millscan.images.crops import read_thumbnail_box
from millscan.monitor.status import read_status
from millscan.pieces.grading import VERDICTS
from millscan.queries import piece_filters
from millscan.queries.catalog import Row
from millscan.queries.piece_filters import PAGE_SIZE, PaginatedQuery, PieceFilter
from millscan.queries.piece_index import get_shifts
from millscan.reports.certificate import build_certificate_context
from millscan.reports.detail import build_piece_detail, select_ranked_finds
from millscan.reports.render import create_palette, create_template_environment
from millscan.results.review_database import StaleUpdateError
from millscan.results.run_manifest import parse_manifest_time_zone
from millscan.review import image_responses, labelling_queries
from millscan.review.access_control import AccessController
from millscan.review.mutations import MutationHandlers
from millscan.review.state import FrameQuery, PieceQuery, ReviewState
from millscan.review.trends import TrendFilter, compute_trends

_MAX_PLOTTED_DEFECTS = 1500
_MAX_LISTED_FRAMES = 60
_DEFAULT_TREND_DAYS, _LIVE_PIECE_COUNT, _LIVE_FIND_COUNT = 30, 8, 6
_GEOMETRY_COLUMNS = ("x_mm", "width_mm", "length_mm")
_BROWSER_ID_COOKIE = "millscan-browser"


class _FindQuery(BaseModel):
    id: str = ""
    day: str | None = None


class _FramePageQuery(FrameQuery):
    at: str | None = Field(
        default=None, description="The `defect_id` of a detection to scroll to, at full size."
    )


class _FrameImageQuery(FrameQuery):
    shrink: int | None = Field(default=None, ge=1, le=64)


class _PiecePageQuery(PieceQuery, PaginatedQuery):
    kind: Literal["defects", "dismissed", "drawn"] = "defects"
    frames: Literal["some", "all"] = "some"


class _CertificateQuery(PieceQuery):
    least_m: float | None = Field(default=None, ge=0, le=1e6)


def create_app(output_directory: Path, access_controller: AccessController) -> Flask:
    """Create the Flask app that serves `output_directory`, guarded by `access_controller`."""
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 4 << 20
    access_controller.init_app(app)
    state = ReviewState(output_directory)
    MutationHandlers(app, state)
    handlers = _PageHandlers(state, access_controller)
    # The templates pass the endpoint names to `url_for`.
    for path, endpoint, handler in (
        ("/", "pieces", handlers.render_piece_list),
        ("/decide", "queue", handlers.render_decision_queue),
        ("/trends", "trends", handlers.render_trends),
        ("/live", "live", handlers.render_live_status),
        ("/piece", "piece", handlers.render_piece),
        ("/certificate", "certificate", handlers.render_certificate),
        ("/label", "grid", handlers.render_label_grid),
        ("/find", "find", handlers.render_find),
        ("/frame", "frame", handlers.render_frame),
        ("/frame.jpg", "frame_picture", handlers.get_frame_jpeg),
        ("/frame.png", "frame_pixels", handlers.get_frame_png),
        ("/find.jpg", "find_picture", handlers.get_find_context_jpeg),
        ("/api/kept-picture", "kept_picture", handlers.get_thumbnail),
        ("/api/piece-picture", "piece_picture", handlers.get_surface_layouts),
        ("/api/version", "version", handlers.get_version),
    ):
        app.add_url_rule(path, endpoint, cast(RouteCallable, handler))
    app.register_error_handler(HTTPException, handlers.handle_error)
    app.register_error_handler(MillscanError, handlers.handle_error)
    return app


def _build_page_url(**overrides: Any) -> str:
    """Return the current query string with pagination reset and `overrides` applied."""
    return _build_query_string(request.args.to_dict() | {"page": None, "after": None} | overrides)


def _build_query_string(parameters: dict[str, Any]) -> str:
    """Return "?" followed by the URL-encoded `parameters`, omitting falsy values."""
    return "?" + urlencode({key: value for key, value in parameters.items() if value})


class _PageHandlers:
    """The handlers of the GET routes, which read the current request's query parameters."""

    def __init__(self, state: ReviewState, access_controller: AccessController) -> None:
        self._state, self._catalog, self._leases = (
            state,
            state.catalog,
            labelling_queries.FindLeases(),
        )
        self._environment = create_template_environment("millscan.review")
        self._environment.globals |= {
            "url_for": url_for,
            "build_page_url": _build_page_url,
            "build_query_string": _build_query_string,
            "request": request,
            "all_verdicts": VERDICTS,
            "has_token": access_controller.has_token,
        }
        # Compile every template now, so that no request pays for it.
        for name in self._environment.list_templates():
            self._environment.get_template(name)

    def render_piece_list(self) -> str:
        """Render the filtered list of pieces, newest first."""
        return self._render_list("pieces", self._state.parse_request(PieceFilter))

    def render_decision_queue(self) -> str:
        """Render the pieces that await a decision, oldest first."""
        return self._render_list(
            "queue",
            self._state.parse_request(PieceFilter).model_copy(update={"decision": "waiting"}),
        )

    def render_trends(self) -> str:
        """Render the yield and defect charts, by default for the latest 30 days."""
        query, manifest = self._state.parse_request(TrendFilter), self._catalog.manifest
        snapshot, table, _ = self._state.get_piece_tables()
        if not (query.first or query.last):
            query.first, query.last = piece_filters.get_latest_date_range(
                table, _DEFAULT_TREND_DAYS
            )
        template_context = compute_trends(
            snapshot, table, query, parse_manifest_time_zone(manifest), list(get_shifts(manifest))
        )
        filter_parameters = query.model_dump(exclude={"by", "page"})
        return self._render_page(
            "trends",
            query=query,
            filter_parameters=filter_parameters,
            shifts=list(get_shifts(manifest)),
            **template_context,
            **self._get_filter_options(),
        )

    def render_live_status(self) -> str:
        """Render the operator's view: each line's cameras, current piece and latest pieces."""
        self._state.parse_request(PaginatedQuery)
        snapshot, table, _ = self._state.get_piece_tables()
        manifest = self._catalog.manifest
        run_status, lines = read_status(self._catalog.output_directory, manifest), {}
        for line_name in manifest["site"]["lines"]:
            current_piece = run_status["passing"].get(line_name)
            finds = self._catalog.query_rows(
                f"""SELECT * FROM reviewed WHERE line = ? AND pass_id = ? AND kind = 'defects'
                ORDER BY frame DESC LIMIT {_LIVE_FIND_COUNT}""",
                line_name,
                current_piece and current_piece["pass_id"],
            )
            latest_pieces = piece_filters.list_pieces(
                snapshot, table, PieceFilter(line=line_name), None
            )["pieces"][:_LIVE_PIECE_COUNT]
            lines[line_name] = {
                "current_piece": current_piece,
                "finds": self._catalog.attach_thumbnails(finds),
                "latest_pieces": latest_pieces,
            }
        return self._render_page("live", lines=lines)

    def render_piece(self) -> str:
        """Render one piece's verdict, defect maps, frames and one page of its detections."""
        query, state = self._state.parse_request(_PiecePageQuery), self._state
        piece, (_, table, decisions) = state.get_piece_or_404(query), state.get_piece_tables()
        review = state.piece_service.compute_review(piece)
        detail = build_piece_detail(
            piece,
            decisions,
            state.piece_service.get_correction_times(),
            review,
            _MAX_PLOTTED_DEFECTS,
        )
        counts_by_kind = {
            "defects": len(piece.defects),
            "dismissed": len(piece.dismissed),
            "drawn": len(review.drawn_finds),
        }
        finds = review.drawn_finds[query.row_offset :][:PAGE_SIZE]
        if query.kind != "drawn":
            finds = select_ranked_finds(
                piece,
                piece.defects if query.kind == "defects" else piece.dismissed,
                detail["deciding_ids"],
                query.row_offset,
                PAGE_SIZE,
            )
        catalog_rows = self._catalog.load_finds_by_id(
            (find["defect_id"] for find in finds), piece.row["day"]
        )
        frames_by_camera: dict[str, list[Row]] = {}
        for frame in piece.frames.select(
            ["line", "camera", "frame", "status", "detail", "day"]
        ).to_pylist():
            frames_by_camera.setdefault(frame["camera"], []).append(frame)
        merged_finds = [
            find | catalog_rows[find["defect_id"]] | {key: find[key] for key in _GEOMETRY_COLUMNS}
            for find in finds
        ]
        return self._render_page(
            "piece",
            query=query,
            piece=piece.row,
            detail=detail,
            review=review,
            counts_by_kind=counts_by_kind,
            finds=self._catalog.attach_thumbnails(merged_finds),
            total=counts_by_kind[query.kind],
            frames_by_camera=frames_by_camera,
            max_frames=None if query.frames == "all" else _MAX_LISTED_FRAMES,
            next_piece=piece_filters.find_next_waiting_piece(
                table, f"{query.line}\n{query.pass_id}"
            ),
        )

    def render_certificate(self) -> str:
        """Render one piece's printable inspection certificate."""
        query, state = self._state.parse_request(_CertificateQuery), self._state
        template_context = build_certificate_context(
            state.piece_service,
            state.get_piece_or_404(query),
            state.get_piece_tables()[2],
            query.least_m,
        )
        return self._render_page("certificate_page", query=query, **template_context)

    def render_label_grid(self) -> Response:
        """Render a batch of detections for labeling, and set the cookie that keys its lease."""
        query, catalog = self._state.parse_request(labelling_queries.FindFilter), self._catalog
        browser_id = request.cookies.get(_BROWSER_ID_COOKIE, "")[:32] or secrets.token_hex(8)
        html = self._render_page(
            "grid",
            query=query,
            class_counts=labelling_queries.count_labels_by_class(catalog),
            first_day=catalog.first_tracked_day,
            days=[day or "undated" for day in reversed(catalog.list_days())],
            **labelling_queries.build_grid_context(catalog, query, self._leases, browser_id),
        )
        response = make_response(html)
        response.set_cookie(_BROWSER_ID_COOKIE, browser_id, httponly=True, samesite="Lax")
        return response

    def render_find(self) -> str:
        """Render one detection with its label history."""
        find = self._catalog.attach_thumbnails([self._get_find_or_404()])[0]
        if piece := self._state.piece_service.get_piece(find["day"], find["line"], find["pass_id"]):
            piece.add_relative_positions([find])
        label_history, class_counts = (
            labelling_queries.get_label_history(self._catalog, find["defect_id"]),
            labelling_queries.count_labels_by_class(self._catalog),
        )
        return self._render_page(
            "find", find=find, label_history=label_history, class_counts=class_counts
        )

    def render_frame(self) -> str:
        """Render one frame with the boxes of its detections."""
        query = self._state.parse_request(_FramePageQuery)
        frame = self._state.get_frame_or_404(query)
        line, camera, frame_number, day = (frame[key] for key in ("line", "camera", "frame", "day"))
        return self._render_page(
            "frame",
            query=query,
            frame=frame,
            boxes=list(self._state.source_frame_service.iter_finds_in_frame(frame)),
            previous_frame=self._catalog.get_frame(line, camera, frame_number - 1, day),
            next_frame=self._catalog.get_frame(line, camera, frame_number + frame["span"], day),
            class_counts=labelling_queries.count_labels_by_class(self._catalog),
        )

    def get_frame_jpeg(self) -> Response:
        """Return a frame as a JPEG, downscaled by the `shrink` parameter."""
        query = self._state.parse_request(_FrameImageQuery)
        image = self._state.source_frame_service.read_image(self._state.get_frame_or_404(query))
        return Response(
            image_responses.encode_frame_jpeg(image, query.shrink), mimetype="image/jpeg"
        )

    def get_frame_png(self) -> Response:
        """Return a frame as a full-resolution PNG."""
        image = self._state.source_frame_service.read_image(
            self._state.get_frame_or_404(self._state.parse_request(FrameQuery))
        )
        return Response(image_responses.encode_frame_png(image), mimetype="image/png")

    def get_find_context_jpeg(self) -> Response:
        """Return a detection and the surrounding metal as a JPEG."""
        return Response(
            image_responses.render_find_context(
                self._state.source_frame_service, self._get_find_or_404()
            ),
            mimetype="image/jpeg",
        )

    def get_thumbnail(self) -> Response:
        """Return a detection's stored thumbnail.

        The `Mark` header holds the box's x, y, width and height, as fractions of the thumbnail.
        """
        find = self._catalog.attach_thumbnails([self._get_find_or_404()])[0]
        thumbnail = find["picture"] or abort(404, "This detection has no stored thumbnail.")
        box = read_thumbnail_box(
            thumbnail, ((find["x1"] - find["x0"]) / 2, (find["y1"] - find["y0"]) / 2)
        )
        return Response(thumbnail, mimetype="image/jpeg", headers={"Mark": ",".join(map(str, box))})

    def get_surface_layouts(self) -> Row:
        """Return the positions of a piece's frames and defects on each of its surfaces."""
        return self._state.piece_service.build_surface_layouts(
            self._state.get_piece_or_404(self._state.parse_request(PieceQuery))
        )

    def get_version(self) -> Row:
        """Return a version that changes whenever a piece list would, for pages to poll."""
        self._catalog.refresh()
        return {"version": self._format_version()}

    def handle_error(self, error: HTTPException | MillscanError) -> tuple[str | Row, int]:
        """Return the body and HTTP status for `error`: JSON for API and image paths, else HTML."""
        if isinstance(error, HTTPException):
            status_code, message = error.code or 500, str(error.description)
        elif isinstance(error, UnreadableError):
            status_code, message = 404, f"The frame cannot be displayed: {error}."
        else:
            status_code = (
                409
                if isinstance(error, StaleUpdateError)
                else 400
                if isinstance(error, ConfigError)
                else 500
            )
            message = str(error)
        if request.path.startswith("/api/") or request.path.endswith((".jpg", ".png")):
            return {"error": message}, status_code
        return (
            self._environment.get_template("error.html").render(
                status_code=status_code, message=message
            ),
            status_code,
        )

    def _render_list(self, endpoint: str, query: PieceFilter) -> str:
        """Render the page of pieces that match `query`, oldest first if `endpoint` is "queue"."""
        snapshot, table, _ = self._state.get_piece_tables()
        time_zone = parse_manifest_time_zone(self._catalog.manifest)
        template_context = piece_filters.list_pieces(
            snapshot, table, query, time_zone, oldest_first=endpoint == "queue"
        )
        return self._render_page(
            "pieces",
            query=query,
            is_queue=endpoint == "queue",
            **template_context,
            **self._get_filter_options(),
        )

    def _get_filter_options(self) -> Row:
        """Return `{"filter_options": ...}` with the distinct lines, products and recipes."""
        table = self._state.get_piece_tables()[1]
        return {
            "filter_options": {
                column: piece_filters.get_distinct_values(table, column)
                for column in ("line", "product", "recipe")
            }
        }

    def _get_find_or_404(self) -> Row:
        """Return the detection for the request's `id` and `day`, or abort with HTTP 404."""
        query = self._state.parse_request(_FindQuery)
        return self._catalog.load_finds_by_id([query.id], query.day).get(query.id) or abort(
            404, "No detection has this ID."
        )

    def _format_version(self) -> str:
        """Return "<piece service version>-<run state>", which changes when either does."""
        run_state = read_status(self._catalog.output_directory, self._catalog.manifest)["state"]
        return f"{self._state.piece_service.get_version()}-{run_state}"

    def _render_page(self, template_name: str, **template_context: Any) -> str:
        """Render a template with `template_context` and the variables that every page uses."""
        catalog = self._catalog
        snapshot, table, _ = self._state.get_piece_tables()
        predicted_labels, run_status = (
            sorted(catalog.predicted_labels | set(snapshot.labels)),
            read_status(catalog.output_directory, catalog.manifest),
        )
        return self._environment.get_template(f"{template_name}.html").render(
            run_name=catalog.output_directory.absolute().name,
            manifest=catalog.manifest,
            time_zone=parse_manifest_time_zone(catalog.manifest),
            run_status=run_status | {"heard": datetime.fromtimestamp(run_status["heard"], UTC)},
            version=self._format_version(),
            queue_length=pc.sum(pc.equal(table["decision"], "waiting")).as_py() or 0,
            predicted_labels=predicted_labels,
            get_class_color=create_palette(
                set(predicted_labels) - set(catalog.manifest["harmless"])
            ),
            page_count=math.ceil(template_context.get("total", 0) / PAGE_SIZE),
            **template_context,
        )
