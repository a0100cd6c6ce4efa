"""Settings for publishing a live line's severe defects and verdicts over MQTT and OPC UA.

Credentials are read from environment variables, never from the site file.
"""

import os
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from millscan.config.grading import Verdict
from millscan.config.settings import RelativePath, SettingsModel
from millscan.core.errors import ConfigError


def read_credentials(variable_name: str) -> tuple[str, str]:
    """Return the username and password from the environment variable `variable_name`.

    Raises:
        ConfigError: The variable is unset, or is not of the form `name:password`.
    """
    username, separator, password = os.environ.get(variable_name, "").partition(":")
    if not separator:
        raise ConfigError(f"credentials_env: set {variable_name} to name:password.")
    return username, password


class MqttSettings(SettingsModel):
    """The connection to an MQTT broker.

    Attributes:
        topic: The prefix of all topics.
        certificate: The client certificate file.
        key: The private key file for `certificate`.
        credentials_env: The environment variable that contains `name:password`.
    """

    host: str = Field(min_length=1)
    port: int | None = Field(
        default=None, ge=1, le=65535, description="Default: 1883, or 8883 with TLS."
    )
    topic: str = Field(default="millscan", pattern=r"^[^#+\x00]+$")
    version: Annotated[Literal["5", "3.1.1"], BeforeValidator(str)] = Field(
        default="5", description="The protocol version. Only MQTT 5 reports a denied message."
    )
    tls: bool = False
    ca_file: RelativePath | None = Field(
        default=None, description="The CA certificates. Default: the system's trust store."
    )
    certificate: RelativePath | None = None
    key: RelativePath | None = None
    credentials_env: str | None = None

    @model_validator(mode="after")
    def _validate_tls_files(self) -> Self:
        if (self.ca_file or self.certificate or self.key) and not self.tls:
            raise ValueError("ca_file, certificate and key require `tls: true`")
        return self


class OpcUaSettings(SettingsModel):
    """The built-in OPC UA server. Any endpoint but loopback requires all the security settings.

    Attributes:
        endpoint: The URL on which the server listens.
        certificate: The server certificate file.
        key: The private key file for `certificate`.
        credentials_env: The environment variable that contains the clients' `name:password`.
    """

    endpoint: str = Field(
        default="opc.tcp://127.0.0.1:4840", pattern=r"^opc\.tcp://[^@/]+:\d+(/.*)?$"
    )
    certificate: RelativePath | None = None
    key: RelativePath | None = None
    credentials_env: str | None = None

    @model_validator(mode="after")
    def _validate_security(self) -> Self:
        """Require `certificate` and `key` together, and both with credentials beyond loopback."""
        if bool(self.certificate) != bool(self.key):
            raise ValueError("certificate and key must be set together")
        is_loopback = urlsplit(self.endpoint).hostname in {"127.0.0.1", "localhost", "::1"}
        if not is_loopback and not (self.certificate and self.credentials_env):
            raise ValueError(
                "an endpoint beyond loopback requires certificate, key and credentials_env"
            )
        return self


class AlarmSettings(SettingsModel):
    """The `alarms` section of a site: the protocols, severe verdicts and heartbeat interval."""

    mqtt: MqttSettings | None = None
    opcua: OpcUaSettings | None = None
    severe: tuple[Verdict, ...] = Field(
        default=("reject",),
        description="A defect that meets a rule with one of these verdicts alarms immediately.",
    )
    heartbeat_s: float = Field(default=5, ge=0.05)

    @property
    def configured_protocols(self) -> list[str]:
        """The names of the configured protocols: `mqtt`, `opcua`, both or neither."""
        return [name for name in ("mqtt", "opcua") if getattr(self, name)]
