"""The MQTT output. paho connects and retries in its own thread, so an outage blocks nothing."""

import json
import secrets
import threading
import time
from collections.abc import Callable
from itertools import islice
from typing import Any
from urllib.parse import quote

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from millscan.config.alarms import MqttSettings, read_credentials
from millscan.core.errors import ConfigError
from millscan.monitor.alarms.messages import FORMAT, MAX_PENDING_MESSAGES, AlarmMessage

_KEEP_ALIVE_S, _SESSION_EXPIRY_S = 15, 300
_MAX_RETRIES_PER_HEARTBEAT = 500
_FLUSH_TIMEOUT_S = 3
_INPUT_SUBTOPICS = ("next-piece", "piece-end")


class MqttOutput:
    """An `AlarmOutput` that publishes to an MQTT broker, to which it connects in the background.

    A message is delivered once the broker has acknowledged it (QoS 1).

    Args:
        settings: The broker, its security settings and the topic prefix.
        lines: The names of the lines whose input topics it subscribes to.
        on_piece_message: Called with (line name, is piece end, payload) for each message on
            `next-piece` or `piece-end`, except retained ones.
        on_delivered: Called with the ID of each delivered message.

    Raises:
        ConfigError: The credentials or the TLS files cannot be loaded.
    """

    def __init__(
        self,
        settings: MqttSettings,
        lines: list[str],
        on_piece_message: Callable[[str, bool, str], None],
        on_delivered: Callable[[str], None],
    ) -> None:
        self._topic_prefix, self._on_piece_message, self._on_delivered = (
            settings.topic,
            on_piece_message,
            on_delivered,
        )
        self._inputs_by_topic = {
            _build_topic(self._topic_prefix, line, subtopic): (line, subtopic == "piece-end")
            for line in lines
            for subtopic in _INPUT_SUBTOPICS
        }
        self._lock = threading.Lock()
        # By packet ID. A heartbeat is stored as None.
        self._in_flight_messages: dict[int, AlarmMessage | None] = {}
        # By packet ID, the success of each acknowledgment that arrived before `publish` returned.
        self._early_results: dict[int, bool] = {}
        self._rejected_messages: dict[str, AlarmMessage] = {}  # by message ID
        self._latest_verdict_ids: dict[str, str] = {}  # by line name
        self._is_subscription_allowed = True
        self._client = client = _create_client(settings)
        # The session survives a reconnection, so the broker queues piece announcements meanwhile.
        # It does not survive this run: those announcements would be stale for the next.
        connect_options: dict[str, Any] = {}
        if settings.version == "5":
            connect_options["properties"] = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            connect_options["properties"].SessionExpiryInterval = _SESSION_EXPIRY_S
        self._offline_payload = json.dumps(
            {"format": FORMAT, "type": "heartbeat", "status": "offline"}
        )
        client.will_set(
            f"{self._topic_prefix}/heartbeat", self._offline_payload, qos=1, retain=True
        )
        client.max_queued_messages_set(MAX_PENDING_MESSAGES)
        client.reconnect_delay_set(1, 5)
        client.on_connect, client.on_message = self._subscribe_to_inputs, self._handle_message
        client.on_publish, client.on_subscribe = (
            self._handle_publish_ack,
            self._handle_subscribe_ack,
        )
        client.connect_async(settings.host, _get_port(settings), _KEEP_ALIVE_S, **connect_options)
        client.loop_start()

    @property
    def is_up(self) -> bool:
        """Whether the broker is connected, with no rejected subscription or message outstanding."""
        return (
            self._client.is_connected()
            and self._is_subscription_allowed
            and not self._rejected_messages
        )

    def send_message(self, message: AlarmMessage) -> None:
        """Publish `message`. Each line's latest verdict is retained, for late subscribers."""
        if message["type"] == "verdict":
            self._latest_verdict_ids[message["line"]] = message["id"]
        self._publish_message(message)

    def send_heartbeat(self, message: AlarmMessage) -> None:
        """Publish the heartbeat `message` and retry rejected messages, unless disconnected."""
        if not self._client.is_connected():  # a stale heartbeat is worse than none
            return
        self._publish_payload(
            f"{self._topic_prefix}/heartbeat", json.dumps(message), None, retain=True, qos=0
        )
        with self._lock:
            messages_to_retry = (
                []
                if any(self._in_flight_messages.values())
                else [*islice(self._rejected_messages.values(), _MAX_RETRIES_PER_HEARTBEAT)]
            )
        for rejected_message in messages_to_retry:
            self._publish_message(rejected_message)

    def close(self) -> None:
        """Publish the status `offline`, wait up to 3 s for acknowledgments, and disconnect."""
        if self._client.is_connected():
            self._publish_payload(
                f"{self._topic_prefix}/heartbeat", self._offline_payload, None, retain=True
            )
        deadline = time.monotonic() + _FLUSH_TIMEOUT_S
        while (
            self._in_flight_messages and self._client.is_connected() and time.monotonic() < deadline
        ):
            time.sleep(0.01)
        self._client.disconnect()
        self._client.loop_stop()

    def _publish_message(self, message: AlarmMessage) -> None:
        """Publish JSON to the topic of its line and type, retained if it is the latest verdict."""
        is_latest_verdict = self._latest_verdict_ids.get(message["line"]) == message["id"]
        topic = _build_topic(self._topic_prefix, message["line"], message["type"])
        self._publish_payload(topic, json.dumps(message), message, retain=is_latest_verdict)

    def _publish_payload(
        self, topic: str, payload: str, message: AlarmMessage | None, *, retain: bool, qos: int = 1
    ) -> None:
        """Publish `payload`, and track the delivery of `message`, which is None for a heartbeat."""
        publish_result = self._client.publish(topic, payload, qos, retain)
        with self._lock:
            if publish_result.rc == MQTTErrorCode.MQTT_ERR_QUEUE_SIZE:
                self._record_result(message, is_accepted=False)
            elif publish_result.mid in self._early_results:
                self._record_result(
                    message, is_accepted=self._early_results.pop(publish_result.mid)
                )
            else:
                self._in_flight_messages[publish_result.mid] = message

    def _handle_publish_ack(
        self, client: Client, _: Any, packet_id: int, reason_code: Any, *unused_args: Any
    ) -> None:
        """Record whether the broker accepted a packet, in `_early_results` if not yet in flight."""
        with self._lock:
            if packet_id in self._in_flight_messages:
                self._record_result(
                    self._in_flight_messages.pop(packet_id), is_accepted=not reason_code.is_failure
                )
            else:
                self._early_results[packet_id] = not reason_code.is_failure

    def _record_result(self, message: AlarmMessage | None, *, is_accepted: bool) -> None:
        """Report `message` as delivered, or store it for a retry. The caller holds the lock."""
        if message is None:
            return
        self._rejected_messages.pop(message["id"], None)
        if is_accepted:
            self._on_delivered(message["id"])
            return
        self._rejected_messages[message["id"]] = message
        if len(self._rejected_messages) > MAX_PENDING_MESSAGES:
            # The writer's outbox has also dropped the oldest message, and has counted it.
            del self._rejected_messages[next(iter(self._rejected_messages))]

    def _subscribe_to_inputs(self, client: Client, *unused_args: Any) -> None:
        """Subscribe to every piece input topic, at QoS 1."""
        client.subscribe([(topic, 1) for topic in self._inputs_by_topic])

    def _handle_subscribe_ack(
        self, client: Client, _: Any, packet_id: int, reason_codes: list[Any], *unused_args: Any
    ) -> None:
        """Set `_is_subscription_allowed` to whether the broker accepted every topic."""
        self._is_subscription_allowed = not any(code.is_failure for code in reason_codes)

    def _handle_message(self, client: Client, _: Any, message: MQTTMessage) -> None:
        """Pass an input topic's decoded payload to `on_piece_message`, unless it is retained."""
        # A retained message is ignored, because its piece name may be stale.
        if not message.retain and message.topic in self._inputs_by_topic:
            self._on_piece_message(
                *self._inputs_by_topic[message.topic], message.payload.decode(errors="replace")
            )


def check_broker_connection(settings: MqttSettings, lines: list[str], timeout_s: float) -> None:
    """Connect to the broker and subscribe as a run would, then disconnect.

    Args:
        settings: The broker, its security settings and the topic prefix.
        lines: The names of the lines whose input topics are subscribed to.
        timeout_s: The maximum wait for the connection and its acknowledgments.

    Raises:
        ConfigError: The broker is unreachable, rejects a request or does not respond in time, or
            the credentials or TLS files cannot be loaded.
    """
    client, reason_codes = _create_client(settings), list[Any]()
    client.on_connect = lambda _client, _data, _flags, code, _properties: reason_codes.append(code)
    client.on_subscribe = lambda _client, _data, _id, codes, _properties: reason_codes.extend(codes)
    topics = [
        _build_topic(settings.topic, line, subtopic)
        for line in lines
        for subtopic in _INPUT_SUBTOPICS
    ]
    client.connect_timeout, deadline = timeout_s, time.monotonic() + timeout_s
    try:
        client.connect(settings.host, _get_port(settings))
        client.subscribe([(topic, 1) for topic in topics])
        # One reason code is expected for the connection, and one for each topic.
        while (
            len(reason_codes) <= len(topics)
            and time.monotonic() < deadline
            and not client.loop(0.1)
        ):
            pass
        client.disconnect()
    except OSError as error:
        raise ConfigError(
            f"{settings.host}:{_get_port(settings)} cannot be reached: {error}."
        ) from error
    if failure_code := next((code for code in reason_codes if code.is_failure), None):
        raise ConfigError(f"{settings.host} refuses: {failure_code}.")
    if len(reason_codes) <= len(topics):
        raise ConfigError(
            f"{settings.host} does not respond to MQTT {settings.version}. "
            "Check `version` and `tls` in `alarms.mqtt`."
        )


def _build_topic(prefix: str, line: str, subtopic: str) -> str:
    """Return `prefix/line/subtopic`, with `line` percent-encoded."""
    return f"{prefix}/{quote(line, safe='')}/{subtopic}"


def _get_port(settings: MqttSettings) -> int:
    """Return the configured port, or else 8883 with TLS and 1883 without."""
    return settings.port or (8883 if settings.tls else 1883)


def _create_client(settings: MqttSettings) -> Client:
    """Return an unconnected client with the configured protocol version, credentials and TLS.

    Raises `ConfigError` if the TLS files cannot be loaded.
    """
    if settings.version == "5":
        client_id = f"millscan{secrets.token_hex(7)}"
        client = Client(CallbackAPIVersion.VERSION2, client_id, protocol=MQTTProtocolVersion.MQTTv5)
    else:
        client = Client(CallbackAPIVersion.VERSION2)
    if settings.credentials_env:
        client.username_pw_set(*read_credentials(settings.credentials_env))
    if settings.tls:
        tls_paths = (settings.ca_file, settings.certificate, settings.key)
        ca_path, certificate_path, key_path = (str(path) if path else None for path in tls_paths)
        try:
            client.tls_set(ca_path, certificate_path, key_path)
        except (OSError, ValueError) as error:
            raise ConfigError(f"alarms.mqtt: the TLS files cannot be loaded: {error}") from error
    return client
