"""Delivery tracking: a message is delivered only once the plant has acknowledged it."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace as Fake

import pytest
from asyncua.sync import Client
from asyncua.ua import NodeId

import millscan
from millscan.config.alarms import MqttSettings
from millscan.monitor.alarms import messages
from millscan.monitor.alarms.mqtt import MqttOutput
from millscan.results.counters import RunCounters
from tests.helpers import (
    count_written_frames,
    draw_surface,
    find_free_port,
    run_in_thread,
    run_inline,
    save_image,
    wait_until,
)
from tests.monitor.plant import connect_mqtt_subscriber, filter_messages_by_type, run_mqtt_broker
from tests.monitor.test_alarms import requires_mqtt_broker, write_alarm_site


@contextmanager
def run_broker_with_acl(directory, port, acl_rules):
    (directory / "acl").write_text("topic readwrite #\n" + acl_rules)
    with run_mqtt_broker(directory, port, f"allow_anonymous true\nacl_file {directory}/acl"):
        yield


@pytest.mark.slow
@requires_mqtt_broker
def test_verdict_denied_by_broker_stays_pending_until_allowed(tmp_path):
    port = find_free_port()
    site_path = write_alarm_site(tmp_path, "frame", mqtt={"host": "127.0.0.1", "port": port})
    with run_in_thread(site_path, tmp_path / "out") as monitor:
        with (
            run_broker_with_acl(tmp_path, port, "topic deny millscan/mill/verdict"),
            connect_mqtt_subscriber(port),
        ):
            wait_until(lambda: monitor.is_up_by_output.get("mqtt"))
            save_image(tmp_path / "in/1.png", draw_surface())
            wait_until(lambda: not monitor.is_up_by_output["mqtt"])
            assert (monitor.progress.pending_alarm_count, list(monitor.deliveries)) == (1, [])
        with (
            run_broker_with_acl(tmp_path, port, ""),
            connect_mqtt_subscriber(port) as (_, received_messages),
        ):
            wait_until(
                lambda: (
                    filter_messages_by_type(received_messages, "verdict")
                    and monitor.is_up_by_output["mqtt"]
                )
            )
            wait_until(lambda: not monitor.progress.pending_alarm_count)


@requires_mqtt_broker
def test_announcement_published_during_reconnection_is_received(tmp_path):
    port, piece_names = find_free_port(), []
    with run_mqtt_broker(tmp_path, port), connect_mqtt_subscriber(port) as (client, _):
        output = MqttOutput(
            MqttSettings(host="127.0.0.1", port=port),
            ["mill"],
            lambda *args: piece_names.append(args[2]),
            None,
        )
        wait_until(lambda: client.publish("millscan/mill/next-piece", "before", 1) and piece_names)
        output._client.socket().shutdown(socket.SHUT_RDWR)
        wait_until(lambda: not output.is_up)
        client.publish("millscan/mill/next-piece", "during", 1).wait_for_publish()
        wait_until(lambda: "during" in piece_names, 20)
        output.close()


def test_opc_ua_verdicts_stay_pending_without_client_and_each_triggers_notification(tmp_path):
    endpoint, received_values = f"opc.tcp://127.0.0.1:{find_free_port()}", []
    handler = Fake(datachange_notification=lambda _, value, __: received_values.append(value))
    with run_in_thread(
        write_alarm_site(tmp_path, "frame", opcua={"endpoint": endpoint}), tmp_path / "out"
    ) as monitor:
        for frame_number in (1, 2):
            save_image(tmp_path / f"in/{frame_number}.png", draw_surface(seed=frame_number))
        wait_until(lambda: count_written_frames(monitor) == 2)
        with Client(endpoint, timeout=20) as plc:
            assert (monitor.progress.pending_alarm_count, monitor.is_up_by_output["opcua"]) == (
                2,
                False,
            )
            last_verdict_node = plc.get_node(NodeId.from_string("ns=2;s=lines/mill/LastVerdict"))
            assert last_verdict_node.read_value() == "pass"
            wait_until(lambda: monitor.progress.pending_alarm_count == 1)
            plc.create_subscription(20, handler).subscribe_data_change(
                last_verdict_node, queuesize=100
            )
            wait_until(
                lambda: (
                    not monitor.progress.pending_alarm_count and received_values.count("pass") == 3
                )
            )
            assert (
                plc.get_node(NodeId.from_string("ns=2;s=lines/mill/LastPiece")).read_value() == "2"
            )
            save_image(tmp_path / "in/3.png", draw_surface(seed=3))
            wait_until(
                lambda: received_values.count("pass") == 4 and monitor.is_up_by_output["opcua"]
            )


SUBSCRIBE_AND_EXIT_SCRIPT = """
import os, sys, types
from asyncua.sync import Client
from asyncua.ua import NodeId
(plc := Client(sys.argv[1], timeout=20)).connect()
handler = types.SimpleNamespace(datachange_notification=lambda *_: os._exit(0))
plc.create_subscription(20, handler).subscribe_data_change(
    plc.get_node(NodeId.from_string("ns=2;s=lines/mill/Verdict"))
)
"""


def test_dead_opc_ua_subscriber_acknowledges_no_messages(tmp_path, monkeypatch):
    monkeypatch.setattr("millscan.monitor.alarms.asyncua_adapter._SUBSCRIBER_TIMEOUT_MS", 1000)
    endpoint = f"opc.tcp://127.0.0.1:{find_free_port()}"
    with run_in_thread(
        write_alarm_site(tmp_path, "frame", opcua={"endpoint": endpoint}), tmp_path / "out"
    ) as monitor:
        subprocess.run(
            [sys.executable, "-c", SUBSCRIBE_AND_EXIT_SCRIPT, endpoint], check=True, timeout=60
        )
        wait_until(lambda: monitor.is_up_by_output["opcua"])
        for frame_number in (1, 2):
            save_image(tmp_path / f"in/{frame_number}.png", draw_surface(seed=frame_number))
            wait_until(lambda: count_written_frames(monitor) == frame_number)  # noqa: B023
        wait_until(lambda: not monitor.is_up_by_output["opcua"])
    assert monitor.progress.pending_alarm_count == 2


@pytest.mark.slow
def test_certificate_without_application_uri_is_rejected(tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout a.key -out a.crt -subj /CN=a"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    with pytest.raises(millscan.ConfigError, match="subjectAltName=URI"):
        run_inline(
            write_alarm_site(tmp_path, opcua={"certificate": "a.crt", "key": "a.key"}),
            tmp_path / "out",
        )


def test_outbox_retains_message_until_all_outputs_deliver_and_counts_drops(monkeypatch):
    monkeypatch.setattr(messages, "MAX_PENDING_MESSAGES", 2)
    outbox_arguments = ({}, {}, ["mqtt", "opcua"], counters := RunCounters(), "run", 0)
    outbox = messages.AlarmOutbox(*outbox_arguments)
    for name in "abc":
        outbox.enqueue_piece_message(
            "verdict",
            name,
            "mill",
            Fake(end_time_us=1, name=name, pass_id=name, is_provisional=False),
        )
    outbox.record_deliveries(
        [("mqtt", "run/verdict/b"), ("mqtt", "run/verdict/c"), ("opcua", "run/verdict/c")]
    )
    resent_after_restart = [
        (output, message["piece"])
        for output, message in messages.AlarmOutbox(*outbox_arguments).consume_new_messages()
    ]
    assert (counters.dropped_alarm_count, resent_after_restart) == (1, [("opcua", "b")])
