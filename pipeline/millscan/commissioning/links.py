"""Checks of the MQTT and OPC UA connections. Nothing is published, so a live run is unaffected."""

import errno

from millscan.commissioning.findings import DiagnosticCollector
from millscan.config.site import Site
from millscan.core.errors import ConfigError


def check_plant_connections(site: Site, timeout_s: float, collector: DiagnosticCollector) -> None:
    """Connect to the MQTT broker, and start and stop the OPC UA server, if they are configured.

    Args:
        site: The site, with its `alarms` settings. Nothing is checked if no line has alarms.
        timeout_s: The maximum wait for the broker.
        collector: Receives one diagnostic per protocol.
    """
    alarm_lines = site.list_alarm_lines()
    for protocol in site.alarms.configured_protocols if alarm_lines else ():
        try:
            if site.alarms.mqtt and protocol == "mqtt":
                from millscan.monitor.alarms.mqtt import check_broker_connection

                check_broker_connection(site.alarms.mqtt, alarm_lines, timeout_s)
                collector.add_info(
                    "MQTT", f"{site.alarms.mqtt.host} accepts the connection and the subscriptions."
                )
            elif site.alarms.opcua:
                from millscan.monitor.alarms.opcua import OpcUaOutput

                OpcUaOutput(site.alarms.opcua, alarm_lines, lambda *_: None, lambda _: None).close()
                collector.add_info(
                    "OPC UA", f"The server can listen on {site.alarms.opcua.endpoint}."
                )
        except ModuleNotFoundError:
            collector.add_fault(
                protocol, f"Optional dependencies are missing. Install millscan[{protocol}]."
            )
        except ConfigError as error:
            if getattr(error.__cause__, "errno", None) == errno.EADDRINUSE:
                collector.add_warning(
                    "OPC UA", "The port is in use. This is expected if millscan is already running."
                )
            else:
                collector.add_fault("MQTT" if protocol == "mqtt" else "OPC UA", str(error))
