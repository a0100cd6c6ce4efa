"""The `dashboards` command."""

import re
import shutil
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from millscan.cli.terminal import print_message
from millscan.core import resources
from millscan.core.errors import ConfigError, require_empty_directory

DEFAULT_METRICS_PORT = 9108


def export_dashboards(
    output_directory: Annotated[
        Path, Option("--out", help="The output directory. It must be new or empty.")
    ],
    metrics_port: Annotated[
        int,
        Option(
            "--metrics-port",
            min=1,
            max=65535,
            help="The port that Prometheus scrapes: the --metrics-port of `millscan run`.",
        ),
    ] = DEFAULT_METRICS_PORT,
    email: Annotated[
        list[str] | None,
        Option(
            "--email",
            metavar="ADDRESS",
            help="Email alerts to this address. Requires --smtp. May be repeated.",
        ),
    ] = None,
    smtp: Annotated[
        str | None, Option("--smtp", metavar="HOST:PORT", help="The SMTP server for --email.")
    ] = None,
    webhook: Annotated[
        list[str] | None,
        Option("--webhook", metavar="URL", help="POST alerts to this URL. May be repeated."),
    ] = None,
) -> None:
    """Write the Grafana dashboards and monitoring configuration.

    The output includes the Prometheus and Alertmanager configuration, and a Docker Compose file.
    """
    import yaml

    require_empty_directory(output_directory)
    alertmanager_config = _build_alertmanager_config(email or [], smtp, webhook or [])
    for service in ("grafana", "prometheus"):
        shutil.copytree(
            resources.DASHBOARDS_DIRECTORY / service,
            output_directory / service,
            copy_function=shutil.copyfile,
        )
    shutil.copyfile(
        resources.DASHBOARDS_DIRECTORY / "compose.yaml", output_directory / "compose.yaml"
    )
    prometheus_path = output_directory / "prometheus" / "prometheus.yml"
    prometheus_config = prometheus_path.read_text("utf-8").replace(
        f":{DEFAULT_METRICS_PORT}", f":{metrics_port}"
    )
    prometheus_path.write_text(prometheus_config, "utf-8")
    (output_directory / "alertmanager").mkdir()
    (output_directory / "alertmanager" / "alertmanager.yml").write_text(
        yaml.safe_dump(alertmanager_config), "utf-8"
    )
    print_message(
        f"Run `docker compose up -d` in {output_directory}, and open http://127.0.0.1:3000."
    )
    print_message(f"Prometheus scrapes a run started with --metrics-port {metrics_port}.")
    if not (email or webhook):
        print_message(
            "Alerts will appear only on the Quality dashboard. "
            "To send notifications, pass --email or --webhook."
        )


def _build_alertmanager_config(
    addresses: list[str], smtp: str | None, urls: list[str]
) -> dict[str, Any]:
    """Return a configuration that sends every alert, and its resolution, to every recipient."""
    if bool(addresses) != bool(smtp):
        raise ConfigError("--email and --smtp must be used together.")
    for option, values, pattern in (
        ("--email", addresses, r"[^@\s{}]+@[^@\s{}]+"),
        ("--smtp", [smtp] if smtp else [], r"\S+:\d+"),
        ("--webhook", urls, r"https?://\S+"),
    ):
        if invalid_values := [value for value in values if not re.fullmatch(pattern, value)]:
            raise ConfigError(
                f"{option}: {invalid_values[0]!r} does not have the format that --help shows."
            )
    email_configs = [
        {"to": address, "from": address, "smarthost": smtp, "send_resolved": True}
        for address in addresses
    ]
    webhook_configs = [{"url": url} for url in urls]
    return {
        "route": {"receiver": "people", "group_by": ["alertname", "line"], "group_wait": "10s"},
        "receivers": [
            {"name": "people", "email_configs": email_configs, "webhook_configs": webhook_configs}
        ],
    }
