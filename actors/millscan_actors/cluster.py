"""Ray sessions: an embedded instance that uses only this machine, or an existing cluster."""

import logging
import os
import secrets
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import ray
from ray._private.node import Node

from millscan.config.site import Site
from millscan.core.errors import ConfigError
from millscan.core.runtime import get_cpu_count, get_memory_limit_bytes
from millscan_actors.sizing import MIN_OBJECT_STORE_BYTES, compute_resource_allocation

_EMBEDDED_ENVIRONMENT = {"RAY_AUTH_MODE": "token", "RAY_worker_niceness": "0"}
_RAY_SYSTEM_CONFIG = {
    # By default, freed objects are kept for a second, so each batch touches new memory pages.
    "free_objects_period_milliseconds": 0,
    # Each object in the store costs several calls to Ray, so frame records and crops are inlined.
    "max_direct_call_object_size": 1 << 20,
    # Prestarted workers would wait for tasks, and millscan uses only actors.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}
_AUTH_TOKEN = secrets.token_hex(32)  # Ray caches the first token that a process uses
_SHARED_MEMORY_DIRECTORY, _MAX_SHARED_MEMORY_FRACTION = Path("/dev/shm"), 0.9
_MAX_DISK_STORE_BYTES = 4 << 30  # Ray rejects a disk-backed store of over 10 GB
_log = logging.getLogger("millscan")
_MAX_LOG_FILE_BYTES = str(16 << 20)
_MAX_TEMP_PATH_LENGTH = 35  # Ray appends 70 bytes for a socket path, whose limit is 107


def disable_api_server() -> AbstractContextManager[None]:
    """Return a context in which Ray does not start its API server.

    That server requests cloud metadata addresses, and no setting disables it. If Ray renames the
    patched method, entering the context raises `AttributeError`.
    """
    return _disable_node_methods("start_api_server")


@contextmanager
def _disable_node_methods(*method_names: str) -> Iterator[None]:
    """Replace the named methods of Ray's `Node` class with no-ops, for the context's duration."""
    original_methods = {name: getattr(Node, name) for name in method_names}
    for name in method_names:
        setattr(Node, name, lambda *_, **__: None)
    try:
        yield
    finally:
        for name, method in original_methods.items():
            setattr(Node, name, method)


@contextmanager
def _set_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set `variables`, and restore the whole environment on exit, including Ray's changes."""
    original_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)


@contextmanager
def open_ray_session(address: str | None, object_store_bytes: int) -> Iterator[None]:
    """Connect to Ray for the duration of the `with` block.

    If the caller has already initialized Ray, that instance is used and left running.

    Args:
        address: The `HOST:PORT` of a cluster's head, or None to start an embedded instance.
        object_store_bytes: The object store size of an embedded instance.

    Raises:
        ConfigError: `address` is a URL, token authentication is disabled, or the cluster cannot be
            joined.
    """
    if ray.is_initialized():
        yield
        return
    is_main_thread = threading.current_thread() is threading.main_thread()
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        if address:
            _join_cluster(address, stack)
        else:
            _start_embedded_ray(object_store_bytes, stack)
        if is_main_thread:
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler exits without draining
        yield


def compute_object_store_bytes(site: Site) -> int:
    """Return the object store size for running `site` on this machine.

    The store is in shared memory. If that is too small, it is on disk and a warning is logged.

    Raises:
        ConfigError: The workers do not fit in memory.
    """
    free_shared_bytes = (
        shutil.disk_usage(_SHARED_MEMORY_DIRECTORY).free if _SHARED_MEMORY_DIRECTORY.is_dir() else 0
    )
    if free_shared_bytes >= MIN_OBJECT_STORE_BYTES:
        return compute_resource_allocation(
            site,
            get_cpu_count(),
            get_memory_limit_bytes(),
            _MAX_SHARED_MEMORY_FRACTION * free_shared_bytes,
        ).object_store_bytes
    _log.warning(
        "%s has only %d MB free, so Ray's object store is on disk, which is slower. "
        "In Docker, add --shm-size=2g.",
        _SHARED_MEMORY_DIRECTORY,
        free_shared_bytes >> 20,
    )
    return compute_resource_allocation(
        site, get_cpu_count(), get_memory_limit_bytes(), _MAX_DISK_STORE_BYTES
    ).object_store_bytes


def _start_embedded_ray(object_store_bytes: int, stack: ExitStack) -> None:
    """Start a local Ray instance on loopback, with a temporary session directory.

    Closing `stack` shuts Ray down, restores the environment and deletes the directory.
    """
    temp_root = tempfile.gettempdir()
    session_directory = tempfile.mkdtemp(
        prefix="millscan-",
        dir=temp_root if len(temp_root) + 18 <= _MAX_TEMP_PATH_LENGTH else "/tmp",
    )
    stack.callback(shutil.rmtree, session_directory, ignore_errors=True)
    auth_environment = {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _AUTH_TOKEN)}
    log_environment = {
        "RAY_ROTATION_MAX_BYTES": _MAX_LOG_FILE_BYTES,
        "RAY_ROTATION_BACKUP_COUNT": "1",
    }
    stack.enter_context(
        _set_environment(_EMBEDDED_ENVIRONMENT | auth_environment | log_environment)
    )
    stack.callback(ray.shutdown)
    # There is no autoscaling or log forwarding, so these two processes would only slow the startup.
    with disable_api_server(), _disable_node_methods("start_monitor", "start_log_monitor"):
        ray.init(
            address="local",
            num_cpus=get_cpu_count(),
            object_store_memory=object_store_bytes,
            _memory=get_memory_limit_bytes() - object_store_bytes,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=session_directory,
            _system_config=dict(_RAY_SYSTEM_CONFIG),  # a copy: Ray adds session paths to it
        )


def _join_cluster(address: str, stack: ExitStack) -> None:
    """Connect to the Ray head at `address` (HOST:PORT), and register the shutdown on `stack`.

    Sets `RAY_AUTH_MODE=token` if it is unset. Raises `ConfigError` if it has another value, if
    `address` is a URL, or if the connection fails.
    """
    if "://" in address:
        raise ConfigError(
            f"--address takes the head's HOST:PORT, not {address}. Run millscan on a cluster node."
        )
    if os.environ.setdefault("RAY_AUTH_MODE", "token") != "token":
        raise ConfigError("--address needs Ray's token authentication: set RAY_AUTH_MODE=token.")
    stack.callback(ray.shutdown)
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray raises several unrelated exception types here
        first_line = str(error).partition("\n")[0]
        raise ConfigError(
            f"Cannot join the Ray cluster at {address}: {first_line} "
            "Check the address, the token in RAY_AUTH_TOKEN, and that this machine is a node."
        ) from error
