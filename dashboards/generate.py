"""The generator of the three Grafana dashboards. Run it as `python dashboards/generate.py`."""

import json
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import bargauge, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.builders.common import ReduceDataOptions
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model

OUTPUT_DIRECTORY = Path(__file__).parent / "grafana" / "dashboards"
DATA_SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
LINE_FILTER = 'line=~"$line"'
CAMERA_FILTER = f'{LINE_FILTER}, camera=~"$camera"'
CAMERA_LEGEND = "{{line}} {{camera}}"


def format_rate(metric: str, label_filter: str = "", window: str = "$__rate_interval") -> str:
    """Return the PromQL rate over `window` of the counter `metric`, filtered by `label_filter`."""
    return f"rate(millscan_{metric}{{{label_filter}}}[{window}])"


def format_increase(metric: str, label_filter: str) -> str:
    """Return the PromQL increase of `metric` over the time range, filtered by `label_filter`."""
    return f"increase(millscan_{metric}{{{label_filter}}}[$__range])"


def exclude_dead_cameras(series: str) -> str:
    """Filter the PromQL `series`, so that a dead camera shows no data, and never zero defects."""
    return f"({series} and on (line, camera) millscan_camera_up == 1)"


def format_quantile(fraction: float, metric: str, group_label: str, label_filter: str = "") -> str:
    """Return the PromQL quantile `fraction` of the histogram `metric`, for each `group_label`."""
    return (
        f"histogram_quantile({fraction}, sum by (le, {group_label}) "
        f"({format_rate(f'{metric}_bucket', label_filter)})) >= 0"
    )


def build_panel(
    panel_module: Any, title: str, description: str, unit: str, queries: dict[str, str], span: int
) -> Any:
    """Return a panel builder with the options that all panels share.

    Args:
        panel_module: The SDK's `timeseries`, `stat` or `bargauge` module.
        title: The panel's heading.
        description: Its tooltip.
        unit: A Grafana unit ID.
        queries: Up to three PromQL expressions, by legend format.
        span: The width in grid columns, out of 24.
    """
    builder = (
        panel_module.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .datasource(DATA_SOURCE)
        .min(0)
    )
    builder = builder.span(span).height(4 if panel_module is stat else 9).no_value("No data")
    if panel_module is not timeseries:
        builder = builder.reduce_options(ReduceDataOptions().calcs(["lastNotNull"]))
    for ref_id, (legend, expression) in zip("ABC", queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(ref_id).expr(expression).legend_format(legend)
        builder = builder.with_target(
            query.range() if panel_module is timeseries else query.instant()
        )
    return builder


def build_graph(
    title: str, description: str, unit: str, queries: dict[str, str], span: int = 12
) -> Any:
    """Return a time series panel builder. The arguments are those of `build_panel`."""
    return build_panel(timeseries, title, description, unit, queries, span).fill_opacity(10)


def build_stat(
    title: str, description: str, unit: str, query: str, legend: str = "", span: int = 6
) -> Any:
    """Return a stat panel builder that shows the value of one `query`, labeled with `legend`."""
    builder = build_panel(stat, title, description, unit, {legend: query}, span)
    return builder.color_mode(common.BigValueColorMode.NONE).graph_mode(
        common.BigValueGraphMode.NONE
    )


def build_bar_gauge(title: str, description: str, unit: str, legend: str, query: str) -> Any:
    """Return a panel builder with a horizontal bar, labeled with `legend`, per `query` series."""
    color_scheme = dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("blue")
    builder = build_panel(bargauge, title, description, unit, {legend: query}, 12).color_scheme(
        color_scheme
    )
    return builder.orientation(common.VizOrientation.HORIZONTAL)


def build_alerts_panel() -> Any:
    """Return the builder of the panel that lists the firing alerts."""
    firing_query = 'max by (alertname, line, camera) (ALERTS{alertstate="firing"})'
    fallback_query = 'label_replace(vector(0), "alertname", "No alerts", "", "")'
    color_mappings = {
        str(value): model.ValueMappingResult(color=color)
        for value, color in enumerate(("green", "red"))
    }
    builder = build_stat(
        "Alerts",
        "Those that are firing now. Alertmanager passes them on.",
        "none",
        f"{firing_query} or on () {fallback_query}",
        "{{alertname}} " + CAMERA_LEGEND,
        24,
    )
    colored_builder = builder.mappings([model.ValueMap(options=color_mappings)]).color_mode(
        common.BigValueColorMode.BACKGROUND
    )
    return colored_builder.text_mode(common.BigValueTextMode.NAME)


def build_quality_panels() -> list[Any]:
    """Return the panel builders for defects, yield and coverage."""
    area_rate = exclude_dead_cameras(format_rate("inspected_square_meters_total", CAMERA_FILTER))
    defect_rate = exclude_dead_cameras(format_rate("defects_total", CAMERA_FILTER))
    inspected_frame_rate = exclude_dead_cameras(
        format_rate("frames_total", f'{CAMERA_FILTER}, status="inspected"')
    )
    piece_count = f"(sum({format_increase('pieces_total', LINE_FILTER)}) > 0)"
    passed_count = format_increase("pieces_total", f'{LINE_FILTER}, verdict="pass"')
    return [
        build_alerts_panel(),
        build_stat(
            "Yield",
            "Pieces that passed, of all graded in the time shown.",
            "percentunit",
            f"sum({passed_count}) / {piece_count}",
        ),
        build_stat(
            "Coverage",
            "The share of each piece that was inspected, on average.",
            "percentunit",
            f"sum({format_increase('covered_pieces_total', LINE_FILTER)}) / {piece_count}",
        ),
        build_stat(
            "Area inspected",
            "In the time shown, on lines with a scale.",
            "areaM2",
            f"sum({format_increase('inspected_square_meters_total', CAMERA_FILTER)})",
        ),
        build_stat(
            "Dead cameras",
            "Their metal is missing from every rate below.",
            "none",
            f"sum(1 - millscan_camera_up{{{CAMERA_FILTER}}})",
        ),
        build_graph(
            "Defects per square metre",
            "By class. Blank while nothing is inspected.",
            "none",
            {
                "{{line}} {{class}}": f"sum by (line, class) ({defect_rate}) / on (line) group_left () "
                f"(sum by (line) ({area_rate}) > 0)"
            },
        ),
        build_graph(
            "Defects per frame",
            "By camera. This needs no scale.",
            "none",
            {
                CAMERA_LEGEND: f"sum by (line, camera) ({defect_rate}) "
                f"/ (sum by (line, camera) ({inspected_frame_rate}) > 0)"
            },
        ),
        build_bar_gauge(
            "Verdicts",
            "Pieces graded in the time shown.",
            "none",
            "{{line}} {{verdict}}",
            f"round(sum by (line, verdict) ({format_increase('pieces_total', LINE_FILTER)}))",
        ),
        build_bar_gauge(
            "Position across the width",
            "Defects in each tenth of a camera's view, from its first "
            "column. One tall bar points to a roll, a guide or a cutter.",
            "none",
            CAMERA_LEGEND + " lane {{lane}}",
            f"round({exclude_dead_cameras(format_increase('defects_by_lane_total', CAMERA_FILTER))})",
        ),
        build_graph(
            "Frames not inspected",
            "Each leaves a gap on its piece.",
            "ops",
            {
                CAMERA_LEGEND + " {{status}}": format_rate(
                    "frames_total", f'{CAMERA_FILTER}, status!~"inspected|no_metal"'
                )
            },
        ),
        build_graph(
            "Dismissed as harmless",
            "A rise can mean changed grain, swarf or insects.",
            "ops",
            {
                "{{line}} {{class}}": "sum by (line, class) "
                f"({exclude_dead_cameras(format_rate('dismissed_total', CAMERA_FILTER))})"
            },
        ),
    ]


def build_pipeline_panels() -> list[Any]:
    """Return the panel builders for throughput, latency and stage load."""
    utilization = f"{format_rate('stage_busy_seconds_total')} / millscan_stage_workers"
    return [
        build_stat(
            "Bottleneck",
            "The stage whose workers are busiest.",
            "percentunit",
            f"topk(1, {utilization})",
            "{{stage}}",
        ).text_mode(common.BigValueTextMode.VALUE_AND_NAME),
        build_stat(
            "Recipe and device",
            "What is judging the frames.",
            "none",
            "millscan_run_info",
            "{{recipe}} {{recipe_hash}}, {{device}}",
        ).text_mode(common.BigValueTextMode.NAME),
        build_stat(
            "Replay",
            "Blank when every line is live.",
            "percentunit",
            "millscan_replay_progress_ratio",
        ),
        build_stat("Free disk", "Under the results.", "bytes", "millscan_disk_free_bytes"),
        build_graph(
            "Throughput",
            "Frames finished each second.",
            "ops",
            {
                CAMERA_LEGEND: f"sum by (line, camera) ({format_rate('frames_total', CAMERA_FILTER)})"
            },
        ),
        build_graph(
            "Latency",
            "From a frame's arrival until it is classified.",
            "s",
            {
                "{{line}} median": format_quantile(
                    0.5, "frame_latency_seconds", "line", CAMERA_FILTER
                ),
                "{{line}} 99%": format_quantile(
                    0.99, "frame_latency_seconds", "line", CAMERA_FILTER
                ),
            },
        ),
        build_graph(
            "Busy",
            "Of each stage's workers. Add workers to one that stays near 100%.",
            "percentunit",
            {"{{stage}}": utilization},
            8,
        ),
        build_graph(
            "Waiting",
            "Frames in the queue before each stage.",
            "none",
            {"{{stage}}": "millscan_queue_frames"},
            8,
        ),
        build_graph(
            "Held by backpressure",
            "The bottleneck is the first stage after those that are held.",
            "percentunit",
            {"{{stage}}": format_rate("stage_blocked_seconds_total")},
            8,
        ),
        build_graph(
            "Time for a batch",
            "The 99th percentile in each stage.",
            "s",
            {"{{stage}}": format_quantile(0.99, "stage_latency_seconds", "stage")},
            8,
        ),
        build_graph(
            "Batch size",
            "It grows by itself under load.",
            "none",
            {
                "{{stage}}": f"{format_rate('batch_frames_sum')} / ({format_rate('batch_frames_count')} > 0)"
            },
            8,
        ),
        build_graph(
            "Restarts",
            "Actors that died or hung, and were replaced.",
            "none",
            {"{{stage}}": "round(increase(millscan_stage_restarts_total[$__rate_interval]))"},
            8,
        ),
    ]


def build_camera_panels() -> list[Any]:
    """Return the panel builders for camera state and image health."""

    def build_camera_queries(metric: str) -> dict[str, str]:
        return {CAMERA_LEGEND: f"millscan_{metric}{{{CAMERA_FILTER}}}"}

    state_mappings = {
        str(value): model.ValueMappingResult(text=text, color=color)
        for value, (text, color) in enumerate(
            (("dead", "red"), ("running", "green"), ("line stopped", "blue"))
        )
    }
    state_query = f"millscan_camera_up{{{CAMERA_FILTER}}} + millscan_line_stopped"
    return [
        build_stat(
            "State",
            "A line has stopped when all its cameras are quiet. One that is quiet alone, "
            "or cannot be reached, is dead.",
            "none",
            state_query,
            CAMERA_LEGEND,
            24,
        )
        .mappings([model.ValueMap(options=state_mappings)])
        .color_mode(common.BigValueColorMode.BACKGROUND),
        build_graph(
            "Age of the last frame",
            "For live cameras.",
            "s",
            build_camera_queries("camera_frame_age_seconds"),
        ),
        build_graph(
            "Brightness",
            "Of the metal. A slow fall is a fading lamp or a dirty window.",
            "percentunit",
            build_camera_queries("camera_brightness_ratio"),
        ),
        build_graph(
            "Saturation",
            "Metal at full white, where nothing can be seen.",
            "percentunit",
            build_camera_queries("camera_saturation_ratio"),
            8,
        ),
        build_graph(
            "Sharpness",
            "The step between neighbouring pixels. A fall is a dirty or shifted lens.",
            "percentunit",
            build_camera_queries("camera_sharpness_ratio"),
            8,
        ),
        build_graph(
            "Frozen",
            "1 while a camera repeats one picture.",
            "none",
            build_camera_queries("camera_frozen"),
            8,
        ),
    ]


def build_variable(name: str, query: str) -> Any:
    """Return the builder of a multi-value dashboard variable `name`, with values from `query`."""
    builder = dashboard.QueryVariable(name).label(name.title()).datasource(DATA_SOURCE).query(query)
    refreshing_builder = builder.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
    return refreshing_builder.multi(True).include_all(True).all_value(".*")


def generate_dashboards() -> dict[str, str]:
    """Return the JSON text of each dashboard, by file name."""
    json_by_file_name = {}
    for name, build_panels, description in (
        ("quality", build_quality_panels, "Defects, yield and coverage."),
        (
            "pipeline",
            build_pipeline_panels,
            "Throughput, latency, and which stage holds the others up.",
        ),
        ("cameras", build_camera_panels, "Whether each camera and lamp is well."),
    ):
        dashboard_builder = (
            dashboard.Dashboard(f"millscan {name.title()}")
            .uid(f"millscan-{name}")
            .description(description)
            .tags(["millscan"])
            .refresh("10s")
            .time("now-1h", "now")
            .with_variable(
                dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
            )
            .with_variable(build_variable("line", "label_values(millscan_camera_up, line)"))
            .with_variable(
                build_variable(
                    "camera", f"label_values(millscan_camera_up{{{LINE_FILTER}}}, camera)"
                )
            )
        )
        for panel_id, builder in enumerate(build_panels(), 1):
            dashboard_builder = dashboard_builder.with_panel(builder.id(panel_id))
        content = json.loads(JSONEncoder().encode(dashboard_builder.build()))
        json_by_file_name[f"{name}.json"] = json.dumps(content, indent=1, sort_keys=True) + "\n"
    return json_by_file_name


if __name__ == "__main__":
    for file_name, json_text in generate_dashboards().items():
        (OUTPUT_DIRECTORY / file_name).write_text(json_text, "utf-8")
