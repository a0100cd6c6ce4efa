"""Access to an OPC UA server's subscription state, for which asyncua has no public API."""

from collections.abc import Iterable
from typing import Any

from asyncua import ua

_SUBSCRIBER_TIMEOUT_MS = 10_000


def get_subscriptions(server: Any, nodes: Iterable[Any]) -> set[Any]:
    """Return the subscriptions on `server` that monitor the value of any of `nodes`.

    A dead client's subscription is included until its session times out.
    """
    value_attributes = (
        server.iserver.aspace[node.nodeid].attributes[ua.AttributeIds.Value] for node in nodes
    )
    return {
        callback.__self__.isub
        for attribute in value_attributes
        for callback in list(attribute.datachange_callbacks.values())
    }


def is_subscriber_responsive(subscription: Any) -> bool:
    """Return whether the client of `subscription` is still sending publish requests."""
    idle_ms = subscription._publish_cycles_count * subscription.data.RevisedPublishingInterval
    return bool(idle_ms < _SUBSCRIBER_TIMEOUT_MS)


def get_next_notification_number(subscription: Any) -> int:
    """Return the sequence number of the notification in which `subscription` sends a new change."""
    return int(subscription._notification_seq)


def is_notification_acknowledged(subscription: Any, notification_number: int) -> bool:
    """Return whether the client of `subscription` has acknowledged `notification_number`."""
    return (
        notification_number < get_next_notification_number(subscription)
        and notification_number not in subscription._not_acknowledged_results
    )
