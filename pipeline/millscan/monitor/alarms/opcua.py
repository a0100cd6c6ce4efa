"""The OPC UA output: a server, in its own thread, to which the plant's clients subscribe."""

import asyncio
import hmac
import json
import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from asyncua import Server, ua
from asyncua.common.callback import CallbackType
from asyncua.crypto.permission_rules import User, UserRole
from cryptography import x509

from millscan.config.alarms import OpcUaSettings, read_credentials
from millscan.core.errors import ConfigError
from millscan.monitor.alarms.asyncua_adapter import (
    get_next_notification_number,
    get_subscriptions,
    is_notification_acknowledged,
    is_subscriber_responsive,
)
from millscan.monitor.alarms.messages import MAX_PENDING_MESSAGES, AlarmMessage

NAMESPACE_URI = "urn:millscan"
# The maximum wait for the server to start or stop, and how long a client's read keeps `is_up` true.
_START_STOP_TIMEOUT_S = _POLL_TIMEOUT_S = 60
_Topic = tuple[str, str]  # (line name, message type)
# `LastPiece` and `LastVerdict` hold plain text, for controllers that cannot parse JSON.
_NODE_NAMES_BY_MESSAGE_TYPE = {
    "verdict": ("LastPiece", "LastVerdict", "Verdict"),
    "defect": ("Defect",),
    "decision": ("Decision",),
}

logging.getLogger("asyncua").addHandler(logging.NullHandler())


class _PendingMessage(NamedTuple):
    """An undelivered message.

    Attributes:
        message: The content.
        notification_numbers: By subscription, the number of the notification that carries it.
    """

    message: AlarmMessage
    notification_numbers: dict[Any, int]


class _UserManager:
    """An asyncua user manager that accepts one (username, password), or anyone if given None."""

    def __init__(self, credentials: tuple[str, str] | None) -> None:
        self._credentials = credentials

    def get_user(
        self, iserver: Any, username: str | None = None, password: str | None = None, **_: Any
    ) -> User | None:
        """Return a user if `username` and `password` are valid, or None to reject the session."""
        if self._credentials is None:
            return User(role=UserRole.User)
        provided, expected = f"{username}:{password}".encode(), ":".join(self._credentials).encode()
        return User(role=UserRole.User) if hmac.compare_digest(provided, expected) else None


class OpcUaOutput:
    """An `AlarmOutput` that writes messages to the nodes of an OPC UA server, which it starts.

    A message is delivered once a subscriber has acknowledged it, or a client has read it.

    Args:
        settings: The endpoint and its security settings.
        lines: The names of the lines to create nodes for.
        on_piece_message: Called with (line name, is piece end, payload) when a client writes
            `NextPiece` or `EndPiece`.
        on_delivered: Called with the ID of each delivered message. Both callbacks run in the
            server's thread.

    Raises:
        ConfigError: The server cannot be started.
    """

    def __init__(
        self,
        settings: OpcUaSettings,
        lines: list[str],
        on_piece_message: Callable[[str, bool, str], None],
        on_delivered: Callable[[str], None],
    ) -> None:
        self._on_piece_message, self._on_delivered = on_piece_message, on_delivered
        self._pending_by_topic: dict[_Topic, deque[_PendingMessage]] = defaultdict(
            lambda: deque(maxlen=MAX_PENDING_MESSAGES)
        )
        self._topics_by_node_id: dict[Any, _Topic] = {}
        self._current_messages: dict[_Topic, AlarmMessage] = {}  # what each topic's nodes hold
        self._last_read_time = -math.inf
        self._nodes: dict[tuple[str, str], Any] = {}  # by (line name or "", node name)
        self._inputs_by_node_id: dict[Any, tuple[str, bool]] = {}  # (line name, is piece end)
        self._loop = asyncio.new_event_loop()
        self._publish_lock = asyncio.Lock()  # preserves the order of messages
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        try:
            self._submit_task(self._start_server(settings, lines)).result(_START_STOP_TIMEOUT_S)
        except (OSError, ValueError) as error:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise ConfigError(f"alarms.opcua: cannot serve {settings.endpoint}: {error}") from error

    @property
    def is_up(self) -> bool:
        """Whether a message node has a responsive subscriber, or was read in the last minute."""
        is_polled = time.monotonic() - self._last_read_time < _POLL_TIMEOUT_S
        return is_polled or any(
            is_subscriber_responsive(subscription)
            for topic in set(self._topics_by_node_id.values())
            for subscription in self._get_subscriptions(topic)
        )

    def send_message(self, message: AlarmMessage) -> None:
        """Write a defect, verdict or decision `message` to its line's nodes, without blocking."""
        self._submit_task(self._publish_pending((message["line"], message["type"]), message))

    def send_heartbeat(self, message: AlarmMessage) -> None:
        """Write `message` to the heartbeat nodes, and process the pending messages."""
        values = {("", "Heartbeat"): json.dumps(message), ("", "Beats"): message["beat"]}
        self._submit_task(self._write_values(values))
        for topic in set(self._topics_by_node_id.values()):
            self._submit_task(self._publish_pending(topic, None))

    def close(self) -> None:
        """Report the last delivered messages, then stop the server and its event loop.

        Waits 0.2 s for subscribers' acknowledgments, which are their delivery receipts, and passes
        the ID of each acknowledged message to `on_delivered`.
        """
        self._submit_task(self._stop_server()).result(_START_STOP_TIMEOUT_S)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _submit_task(self, coroutine: Coroutine[Any, Any, None]) -> Any:
        """Schedule `coroutine` on the server's event loop, and return a concurrent future."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _start_server(self, settings: OpcUaSettings, lines: list[str]) -> None:
        credentials = (
            read_credentials(settings.credentials_env) if settings.credentials_env else None
        )
        self._server = server = Server(user_manager=_UserManager(credentials))
        await server.init()
        server.set_endpoint(settings.endpoint)
        server.set_server_name("millscan")
        await server.set_application_uri(f"{NAMESPACE_URI}:server")
        policy = ua.SecurityPolicyType.NoSecurity
        if settings.certificate and settings.key:
            policy = ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt
            await server.load_certificate(*_read_pem_or_der(settings.certificate))
            key, type_name = _read_pem_or_der(settings.key)
            await server.load_private_key(key, format=type_name)
            await server.set_application_uri(_get_application_uri(server.iserver.certificate))
        server.set_security_policy([policy])
        server.set_identity_tokens(
            [ua.UserNameIdentityToken if credentials else ua.AnonymousIdentityToken]
        )
        namespace_index = await server.register_namespace(NAMESPACE_URI)

        def build_identifiers(line: str, name: str) -> tuple[Any, Any]:
            """Return a node's (node ID, browse name). `line` is empty for a global node."""
            path = f"lines/{line}/{name}" if line else name
            return ua.NodeId(path, namespace_index), ua.QualifiedName(name or line, namespace_index)

        root_node = await server.nodes.objects.add_object_with_id(
            *build_identifiers("", "millscan")
        )
        for name, value in (("Heartbeat", ""), ("Beats", 0)):
            self._nodes["", name] = await root_node.add_variable_with_id(
                *build_identifiers("", name), ua.Variant.from_python(value)
            )
        for line in lines:
            line_node = await root_node.add_object_with_id(*build_identifiers(line, ""))
            for name in (*chain(*_NODE_NAMES_BY_MESSAGE_TYPE.values()), "NextPiece", "EndPiece"):
                self._nodes[line, name] = await line_node.add_variable_with_id(
                    *build_identifiers(line, name), ua.Variant.from_python("")
                )
            for type_name, node_names in _NODE_NAMES_BY_MESSAGE_TYPE.items():
                self._topics_by_node_id |= {
                    self._nodes[line, name].nodeid: (line, type_name) for name in node_names
                }
            for name in ("NextPiece", "EndPiece"):
                await self._nodes[line, name].set_writable()
                self._inputs_by_node_id[self._nodes[line, name].nodeid] = (line, name == "EndPiece")
        server.subscribe_server_callback(CallbackType.PostWrite, self._handle_write)
        server.subscribe_server_callback(CallbackType.PostRead, self._handle_read)
        await server.start()

    def _handle_write(self, event: Any, _: Any) -> None:
        """Pass each successful write of an input node's value to `on_piece_message`."""
        for item, status in zip(
            event.request_params.NodesToWrite, event.response_params, strict=True
        ):
            is_value = item.AttributeId == ua.AttributeIds.Value
            if is_value and item.NodeId in self._inputs_by_node_id and status.is_good():
                self._on_piece_message(
                    *self._inputs_by_node_id[item.NodeId], str(item.Value.Value.Value or "")
                )

    def _handle_read(self, event: Any, _: Any) -> None:
        """Mark a topic's current message as delivered. A polling client receives only that one."""
        items = event.request_params.NodesToRead if event.is_external else ()
        for item in (item for item in items if item.AttributeId == ua.AttributeIds.Value):
            if topic := self._topics_by_node_id.get(item.NodeId):
                self._last_read_time = time.monotonic()
                if (pending := self._pending_by_topic[topic]) and (
                    pending[-1].message is self._current_messages.get(topic)
                ):
                    self._on_delivered(pending.pop().message["id"])

    def _get_subscriptions(self, topic: _Topic) -> set[Any]:
        """Return the client subscriptions to the nodes of `topic`, a (line, message type) pair."""
        line, message_type = topic
        return get_subscriptions(
            self._server,
            (self._nodes[line, name] for name in _NODE_NAMES_BY_MESSAGE_TYPE[message_type]),
        )

    async def _publish_pending(self, topic: _Topic, new_message: AlarmMessage | None) -> None:
        """Enqueue `new_message`, if any, and process the pending messages of `topic`.

        An acknowledged message is reported as delivered. Any other is written to the nodes if a
        subscription has not yet been notified of it. The nodes are left holding the latest message.
        """
        async with self._publish_lock:
            pending, subscriptions = self._pending_by_topic[topic], self._get_subscriptions(topic)
            latest_message = new_message or self._current_messages.get(topic)
            pending.extend([_PendingMessage(new_message, {})] if new_message else [])
            for _ in range(len(pending) if subscriptions else 0):
                message, notification_numbers = entry = pending.popleft()
                if any(
                    is_notification_acknowledged(*notification)
                    for notification in notification_numbers.items()
                ):
                    self._on_delivered(message["id"])
                    continue
                pending.append(entry)
                if unnotified_subscriptions := subscriptions - notification_numbers.keys():
                    notification_numbers |= {
                        subscription: get_next_notification_number(subscription)
                        for subscription in unnotified_subscriptions
                    }
                    await self._write_message(topic, message)
            if latest_message and self._current_messages.get(topic) is not latest_message:
                await self._write_message(topic, latest_message)

    async def _write_message(self, topic: _Topic, message: AlarmMessage) -> None:
        (line, message_type), self._current_messages[topic] = topic, message
        text_values = {"LastPiece": message["piece"], "LastVerdict": message["verdict"]}
        for name in _NODE_NAMES_BY_MESSAGE_TYPE[message_type]:
            node, value = self._nodes[line, name], text_values.get(name) or json.dumps(message)
            if name in text_values and await node.read_value() == value:
                await node.write_value("")  # subscribers are notified only when a value changes
            await node.write_value(value)

    async def _write_values(self, values: dict[tuple[str, str], Any]) -> None:
        for key, value in values.items():
            await self._nodes[key].write_value(value)

    async def _stop_server(self) -> None:
        await asyncio.sleep(0.2)  # lets subscribers receive the last values
        for topic in set(self._topics_by_node_id.values()):
            await self._publish_pending(topic, None)
        await self._server.stop()


def _read_pem_or_der(path: Path) -> tuple[bytes, str]:
    """Return the content of `path` and its format, `pem` or `der`, detected from the content.

    asyncua would infer the format from the suffix, and assume DER for any but `.pem`.
    """
    content = path.read_bytes()
    return content, "pem" if b"-----BEGIN" in content else "der"


def _get_application_uri(certificate: x509.Certificate) -> str:
    """Return the first URI among the subject alternative names of `certificate`.

    Clients reject a server whose application URI differs from the one in its certificate.
    """
    name_extensions = (
        extension.value
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
    )
    for alternative_names in name_extensions:
        for uri in alternative_names.get_values_for_type(x509.UniformResourceIdentifier):
            return uri
    raise ValueError(
        "`certificate` contains no application URI. "
        f"Generate it with subjectAltName=URI:{NAMESPACE_URI}:server"
    )
