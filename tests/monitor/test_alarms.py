"""Alarms end to end, with MQTT and OPC UA clients on loopback."""

import os
import shutil
import socket
import subprocess
import time

import cv2
import numpy as np
import pytest
from asyncua import ua
from asyncua.sync import Client
from asyncua.ua import NodeId

import millscan
from tests.helpers import (
    MILLSCAN_COMMAND,
    count_written_frames,
    draw_pit,
    draw_surface,
    find_free_port,
    read_rows,
    run_in_thread,
    run_inline,
    save_as_frames,
    save_image,
    wait_until,
    write_site_file,
)
from tests.monitor.plant import (
    MOSQUITTO_PATH,
    REJECT_ANY_DEFECT_YAML,
    OpcUaMessageRecorder,
    connect_mqtt_subscriber,
    filter_messages_by_type,
    run_mqtt_broker,
)

requires_mqtt_broker = pytest.mark.skipif(not MOSQUITTO_PATH, reason="Mosquitto is not installed")


def write_alarm_site(tmp_path, pieces_by="belt", input_key="watch", **alarms):
    """Write a one-camera site that reads `in/` and rejects any defect, and return its path."""
    (tmp_path / "in").mkdir(exist_ok=True)
    (tmp_path / "severe.yaml").write_text(REJECT_ANY_DEFECT_YAML)
    return write_site_file(
        tmp_path,
        {"top": {input_key: "in", "mm_per_px": 1}},
        {"by": pieces_by},
        recipe="severe.yaml",
        live={"settle_s": 0},
        alarms={"heartbeat_s": 0.2} | alarms,
    )


def draw_scratched_ingot_frames(seed=0):
    return np.split(
        cv2.line(
            draw_surface(1024, 1024, side_px=100, end_px=150, seed=seed),
            (500, 200),
            (505, 800),
            (60,),
            3,
        ),
        4,
    )


@requires_mqtt_broker
def test_open_defect_raises_alarm_immediately_with_id_of_its_row(tmp_path):
    port, frames = find_free_port(), draw_scratched_ingot_frames()
    with run_mqtt_broker(tmp_path, port), connect_mqtt_subscriber(port) as (client, messages):
        with run_in_thread(
            write_alarm_site(tmp_path, mqtt={"host": "127.0.0.1", "port": port}), tmp_path / "out"
        ) as monitor:
            wait_until(lambda: filter_messages_by_type(messages, "heartbeat"))
            client.publish("millscan/mill/next-piece", "A/17-2", 1)
            wait_until(lambda: monitor.announcements)
            save_image(tmp_path / "in" / "1.png", frames[0])
            (alarm,) = wait_until(lambda: filter_messages_by_type(messages, "defect"))
            for frame_number, frame in enumerate([*frames[1:], *draw_scratched_ingot_frames(1)], 2):
                save_image(tmp_path / "in" / f"{frame_number}.png", frame)
            wait_until(lambda: len(filter_messages_by_type(messages, "verdict")) == 2)
        wait_until(lambda: messages[-1].get("status") == "offline")
    row = read_rows(tmp_path / "out", "defects")[0]
    assert (alarm["defect_id"], alarm["piece"], alarm["rule"]) == (
        row["defect_id"],
        "A/17-2",
        "any mark",
    )
    assert alarm["length_mm"] < 100 < 590 < row["length_mm"]
    assert len(filter_messages_by_type(messages, "defect")) == 2
    verdicts = [
        (message["piece"], message["provisional"], message["sequence"], message["verdict"])
        for message in filter_messages_by_type(messages, "verdict")
    ]
    assert verdicts == [("A/17-2", False, 1, "reject"), ("auto-000002", True, 2, "reject")]


@requires_mqtt_broker
def test_piece_end_signals_split_continuous_strip_into_pieces(tmp_path):
    port = find_free_port()
    site_path = write_alarm_site(tmp_path, mqtt={"host": "127.0.0.1", "port": port})
    with (
        run_mqtt_broker(tmp_path, port),
        connect_mqtt_subscriber(port) as (client, messages),
        run_in_thread(site_path, tmp_path / "out"),
    ):
        wait_until(lambda: filter_messages_by_type(messages, "heartbeat"))
        for frame_number in range(1, 4):
            save_image(tmp_path / "in" / f"{frame_number}.png", draw_surface(seed=frame_number))
            client.publish("millscan/mill/piece-end", "", 1)
            wait_until(lambda: len(filter_messages_by_type(messages, "verdict")) == frame_number)  # noqa: B023
    # The run started in the middle of the first piece.
    assert [message["verdict"] for message in filter_messages_by_type(messages, "verdict")] == [
        "incomplete",
        "pass",
        "pass",
    ]


@pytest.mark.slow
@requires_mqtt_broker
def test_ray_service_sends_alarms_and_drains_on_sigterm(tmp_path):
    port = find_free_port()
    site_path = write_alarm_site(tmp_path, mqtt={"host": "127.0.0.1", "port": port})
    command = [*MILLSCAN_COMMAND, "run", site_path, "--out", tmp_path / "out"]
    with (
        run_mqtt_broker(tmp_path, port),
        connect_mqtt_subscriber(port) as (client, messages),
        subprocess.Popen(command) as process,
    ):
        try:
            wait_until(
                lambda: any(message.get("status") == "ok" for message in list(messages)), 200
            )
            client.publish("millscan/mill/next-piece", "007", 1).wait_for_publish()
            time.sleep(1)
            save_as_frames(np.vstack(draw_scratched_ingot_frames()), tmp_path / "in")
            wait_until(lambda: filter_messages_by_type(messages, "verdict"))
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert [(message["type"], message["piece"]) for message in messages if "piece" in message] == [
        ("defect", "007"),
        ("verdict", "007"),
    ]
    assert (
        filter_messages_by_type(messages, "defect")[0]["defect_id"]
        == read_rows(tmp_path / "out", "defects")[0]["defect_id"]
    )


@pytest.mark.slow
@requires_mqtt_broker
def test_verdicts_survive_broker_outage_and_run_restart(tmp_path):
    port = find_free_port()
    site_path = write_alarm_site(tmp_path, "frame", mqtt={"host": "127.0.0.1", "port": port})
    with run_mqtt_broker(tmp_path, port), connect_mqtt_subscriber(port):
        pass  # creates the subscriber's persistent session on the broker
    with run_in_thread(site_path, tmp_path / "out") as monitor:
        save_image(tmp_path / "in" / "1.png", draw_surface())
        wait_until(lambda: count_written_frames(monitor) == 1)
    with run_in_thread(site_path, tmp_path / "out") as monitor:
        for frame_number in (2, 3):
            save_image(tmp_path / "in" / f"{frame_number}.png", draw_surface(seed=frame_number))
            wait_until(
                lambda: (
                    count_written_frames(monitor) == frame_number  # noqa: B023
                    and not monitor.is_up_by_output["mqtt"]
                )
            )
            with run_mqtt_broker(tmp_path, port), connect_mqtt_subscriber(port) as (_, messages):
                expected_pieces = {"1", "2"} if frame_number == 2 else {"3"}
                wait_until(
                    lambda: (
                        expected_pieces  # noqa: B023
                        <= {
                            message["piece"]
                            for message in filter_messages_by_type(messages, "verdict")
                        }
                    )
                )
                wait_until(lambda: monitor.is_up_by_output["mqtt"])
    assert '"undelivered":{}' in (tmp_path / "out" / ".resume.json").read_text()


@requires_mqtt_broker
def test_mqtt_over_tls_delivers_without_storing_password_in_results(
    tmp_path, tls_certificate, monkeypatch
):
    port, (certificate_path, key_path) = find_free_port(), tls_certificate
    subprocess.run(
        ["mosquitto_passwd", "-b", "-c", tmp_path / "users", "mill", "s3cret"], check=True
    )
    monkeypatch.setenv("LOGIN", "mill:s3cret")
    mqtt = {
        "host": "127.0.0.1",
        "port": port,
        "tls": True,
        "ca_file": str(certificate_path),
        "credentials_env": "LOGIN",
    }
    with (
        run_mqtt_broker(
            tmp_path,
            port,
            f"certfile {certificate_path}\nkeyfile {key_path}\npassword_file {tmp_path}/users",
        ),
        connect_mqtt_subscriber(port, ("mill", "s3cret"), certificate_path) as (_, messages),
        run_in_thread(write_alarm_site(tmp_path, "frame", mqtt=mqtt), tmp_path / "out"),
    ):
        os.utime(
            save_image(tmp_path / "in" / ".history.png", draw_pit(draw_surface(), 99, 99)),
            (1e9, 1e9),
        )
        (tmp_path / "in" / ".history.png").rename(tmp_path / "in" / "1.png")
        time.sleep(0.3)
        save_image(tmp_path / "in" / "2.png", draw_surface(seed=2))
        wait_until(lambda: filter_messages_by_type(messages, "verdict"))
    # 1.png predates the run, so it produces no message.
    assert [message["piece"] for message in messages if "piece" in message] == ["2"]
    assert not any(
        b"s3cret" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()
    )


def test_replay_never_connects_to_plant(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        site_path = write_alarm_site(
            tmp_path,
            input_key="source",
            mqtt={"host": "127.0.0.1", "port": port},
            opcua={"endpoint": f"opc.tcp://127.0.0.1:{port}"},
        )
        save_as_frames(np.vstack(draw_scratched_ingot_frames()), tmp_path / "in")
        assert run_inline(site_path, tmp_path / "out").tally.pieces == {"reject": 1}
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_opc_ua_client_announces_piece_and_receives_its_messages(
    tmp_path, tls_certificate, monkeypatch
):
    from asyncua.crypto.security_policies import SecurityPolicyBasic256Sha256

    monkeypatch.setenv("LOGIN", "mill:s3cret")
    certificate_path, key_path = map(str, tls_certificate)
    endpoint, recorder = f"opc.tcp://127.0.0.1:{find_free_port()}", OpcUaMessageRecorder()
    opcua = {
        "endpoint": endpoint,
        "certificate": certificate_path,
        "key": key_path,
        "credentials_env": "LOGIN",
    }

    def create_client(password):
        opcua_client = Client(endpoint, timeout=20)
        opcua_client.application_uri = "urn:millscan:server"
        opcua_client.set_user("mill")
        opcua_client.set_password(password)
        pem_paths = (shutil.copy(path, f"{path}.pem") for path in (certificate_path, key_path))
        opcua_client.set_security(SecurityPolicyBasic256Sha256, *pem_paths)
        return opcua_client

    with run_in_thread(write_alarm_site(tmp_path, opcua=opcua), tmp_path / "out") as monitor:
        with pytest.raises(ua.UaStatusCodeError), create_client("wrong"):
            pass
        with create_client("s3cret") as plc:
            defect_node, verdict_node, last_verdict_node, next_piece_node = (
                plc.get_node(NodeId.from_string(f"ns=2;s=lines/mill/{node_name}"))
                for node_name in ("Defect", "Verdict", "LastVerdict", "NextPiece")
            )
            plc.create_subscription(20, recorder).subscribe_data_change_many(
                [defect_node, verdict_node], queuesize=100
            )
            with pytest.raises(ua.UaStatusCodeError):
                last_verdict_node.write_value("pass")
            next_piece_node.write_value("007")
            wait_until(lambda: monitor.announcements)
            save_as_frames(np.vstack(draw_scratched_ingot_frames()), tmp_path / "in")
            wait_until(lambda: filter_messages_by_type(recorder.messages, "verdict"))
            assert last_verdict_node.read_value() == "reject"
            plc.get_node(NodeId.from_string("ns=2;s=lines/mill/EndPiece")).write_value("007")
            assert wait_until(lambda: monitor.piece_ends)["mill"][0][1] == "007"
            assert plc.get_node(NodeId.from_string("ns=2;s=Beats")).read_value() > 0
    assert [(message["type"], message["piece"]) for message in recorder.messages] == [
        ("defect", "007"),
        ("verdict", "007"),
    ]


def test_unsecured_opc_ua_endpoint_is_rejected_beyond_loopback(tmp_path):
    with pytest.raises(millscan.ConfigError, match="beyond loopback"):
        millscan.load_site(write_alarm_site(tmp_path, opcua={"endpoint": "opc.tcp://0.0.0.0:4840"}))
