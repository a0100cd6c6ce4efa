"""The connection between a run's messages and the plant's protocols, MQTT and OPC UA."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Protocol

from millscan.config.site import Site
from millscan.core.errors import ConfigError
from millscan.ingest.attributes import parse_piece_message
from millscan.monitor.alarms.messages import FORMAT, AlarmMessage, format_iso_timestamp
from millscan.monitor.monitor import Monitor
from millscan.results.progress import WriterProgress


class AlarmOutput(Protocol):
    """A transport that delivers messages to the plant."""

    @property
    def is_up(self) -> bool:
        """Whether messages can currently be delivered."""

    def send_message(self, message: AlarmMessage) -> None:
        """Send a defect, verdict or decision `message` without blocking."""

    def send_heartbeat(self, message: AlarmMessage) -> None:
        """Send a heartbeat `message` without blocking."""

    def close(self) -> None:
        """Wait briefly for pending deliveries, then disconnect."""


@contextmanager
def open_alarm_outputs(site: Site, monitor: Monitor) -> Iterator[None]:
    """Exchange messages with the plant, and send heartbeats, during the `with` block.

    Args:
        site: Configures the outputs. None is opened if the site has no live line.
        monitor: Provides the outgoing messages. It receives the deliveries, the state of each
            output, and the plant's piece announcements and piece-end signals.

    Raises:
        ConfigError: A protocol's optional dependency is missing, or its output cannot be started.
    """
    lines = site.list_alarm_lines()
    if not lines:
        yield
        return

    def handle_piece_message(line: str, is_piece_end: bool, payload: str) -> None:
        """Record a piece's end or announce a piece in `monitor`. Ignore an empty announcement."""
        piece_name, attributes = parse_piece_message(payload)
        if is_piece_end:
            monitor.record_piece_end(line, piece_name)
        elif piece_name or attributes:
            monitor.announce_piece(line, piece_name, attributes)

    def forward_messages(progress: WriterProgress) -> None:
        """Send each new alarm message in `progress` to the output that it names."""
        for output_name, message in progress.new_messages:
            outputs[output_name].send_message(message)

    def send_heartbeats() -> None:
        """Send the health to every output each `alarms.heartbeat_s`, until `stop_event` is set.

        Also updates `monitor.is_up_by_output`.
        """
        for sequence in count(1):
            timestamp = format_iso_timestamp(time.time() * 1e6)
            message = {"format": FORMAT, "type": "heartbeat", "beat": sequence, "time": timestamp}
            for output in outputs.values():
                output.send_heartbeat(message | monitor.get_health())
            monitor.is_up_by_output = {name: output.is_up for name, output in outputs.items()}
            if stop_event.wait(site.alarms.heartbeat_s):
                return

    outputs: dict[str, AlarmOutput] = {}
    stop_event = threading.Event()
    with ExitStack() as stack:
        try:
            if site.alarms.mqtt:
                from millscan.monitor.alarms.mqtt import MqttOutput

                outputs["mqtt"] = MqttOutput(
                    site.alarms.mqtt,
                    lines,
                    handle_piece_message,
                    lambda message_id: monitor.deliveries.append(("mqtt", message_id)),
                )
                stack.callback(outputs["mqtt"].close)
            if site.alarms.opcua:
                from millscan.monitor.alarms.opcua import OpcUaOutput

                outputs["opcua"] = OpcUaOutput(
                    site.alarms.opcua,
                    lines,
                    handle_piece_message,
                    lambda message_id: monitor.deliveries.append(("opcua", message_id)),
                )
                stack.callback(outputs["opcua"].close)
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"Alarms need {error.name}: install the `mqtt` or `opcua` extra."
            ) from error
        monitor.progress_listeners.append(forward_messages)
        heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
        heartbeat_thread.start()
        stack.callback(heartbeat_thread.join)
        stack.callback(stop_event.set)
        yield
