"""The plant's side of the alarms, on loopback: a Mosquitto broker and message subscribers."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from tests.helpers import wait_until

MOSQUITTO_PATH = shutil.which("mosquitto") or shutil.which("/usr/sbin/mosquitto")
REJECT_ANY_DEFECT_YAML = "grading: {rules: [{name: any mark, verdict: reject}]}"


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_mqtt_broker(directory, port, extra_config="allow_anonymous true"):
    """Run Mosquitto on `port`. Sessions persist in `directory` across broker restarts."""
    config_path = directory / "mosquitto.conf"
    config_path.write_text(
        f"user root\nlistener {port} 127.0.0.1\n{extra_config}\n"
        f"persistence true\npersistence_location {directory}/\n"
    )
    with subprocess.Popen(
        [MOSQUITTO_PATH, "-c", config_path], stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(lambda: is_port_open(port))
            yield
        finally:
            process.terminate()


@contextmanager
def connect_mqtt_subscriber(port, credentials=None, ca_file=None):
    """Yield the client and a list of its received messages, each with `topic` and time `at`."""
    messages, subscription_acks = [], []
    client = Client(CallbackAPIVersion.VERSION2, "plant", clean_session=False)
    if credentials:
        client.username_pw_set(*credentials)
        client.tls_set(str(ca_file))
    client.on_connect = lambda *_: client.subscribe(
        [
            (f"millscan/{subtopic}", 1)
            for subtopic in ("+/defect", "+/verdict", "+/decision", "heartbeat")
        ]
    )
    client.on_subscribe = lambda *_: subscription_acks.append(True)
    client.on_message = lambda _, __, message: messages.append(
        json.loads(message.payload) | {"topic": message.topic, "at": time.time()}
    )
    client.reconnect_delay_set(1, 1)
    client.connect("127.0.0.1", port)
    client.loop_start()
    try:
        wait_until(lambda: subscription_acks)
        yield client, messages
    finally:
        client.disconnect()
        client.loop_stop()


def filter_messages_by_type(messages, message_type):
    """Return the `messages` of `message_type`, deduplicated by ID as a subscriber would do."""
    return list(
        {
            message.get("id", index): message
            for index, message in enumerate(list(messages))
            if message["type"] == message_type
        }.values()
    )


class OpcUaMessageRecorder:
    """An OPC UA subscription handler that records each JSON message, with its time `at`."""

    def __init__(self):
        self.messages = []

    def datachange_notification(self, node, value, data):
        if value:
            self.messages.append(json.loads(value) | {"at": time.time()})
