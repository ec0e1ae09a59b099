"""What keras-tuner's chief and workers lack: heartbeats, and a way to send more than scalars.

Its gRPC service is fixed, so a message travels as JSON in the id of a `get_trial` call, and the
answer in the id of the trial that comes back.
"""

import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection
from concurrent import futures
from typing import Any

from keras_tuner.src.distribute import utils as roles

from keras_revopt.records.store import to_json

MESSAGE = "keras-revopt:"
MESSAGES = ("heartbeat", "report", "annotate")


def is_chief() -> bool:
    return roles.is_chief_oracle()


def is_worker() -> bool:
    return roles.has_chief_oracle() and not roles.is_chief_oracle()


def send(oracle: Any, method: str, **arguments: Any) -> Any:
    """Calls one of the oracle's `MESSAGES`, whether it is here or on the chief."""
    if hasattr(oracle, method):
        return getattr(oracle, method)(**arguments)
    return json.loads(oracle.get_trial(MESSAGE + to_json([method, arguments])).trial_id)


def answer(oracle: Any, message: str) -> str:
    method, arguments = json.loads(message.removeprefix(MESSAGE))
    if method not in MESSAGES:
        raise ValueError(f"A worker may send {MESSAGES}. Received: {method!r}")
    return to_json(getattr(oracle, method)(**arguments))


def repeat(owner: Any, action: Callable[[Any], None], interval: float) -> None:
    """Calls `action(owner)` now and then, in the background, for as long as `owner` exists."""
    reference = weakref.ref(owner)

    def loop() -> None:
        while (alive := reference()) is not None:
            action(alive)
            del alive
            time.sleep(interval)

    threading.Thread(target=loop, daemon=True, name="keras-revopt workers").start()


def start_heartbeat(oracle: Any, interval: float) -> None:
    import grpc
    from keras_tuner.src.distribute.oracle_client import OracleClient

    client = OracleClient(None)

    def beat(_: Any) -> None:
        try:
            send(client, "heartbeat", tuner_id=client.tuner_id)
        except grpc.RpcError:  # The chief is away. The worker's own next call will deal with it.
            return

    repeat(oracle, beat, interval)


class Roster:
    """When the chief last heard from each worker."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._heard: dict[str, float] = {}
        self._beating: set[str] = set()

    def hear(self, tuner_id: str, heartbeat: bool = False) -> None:
        self._heard[tuner_id] = time.monotonic()
        if heartbeat:
            self._beating.add(tuner_id)

    def excuse(self, seconds: float) -> None:
        """Discounts time in which the chief, with its one thread, could not listen."""
        self._heard = {tuner_id: then + seconds for tuner_id, then in self._heard.items()}

    def silent(self, tuner_ids: Collection[str]) -> list[str]:
        deadline = time.monotonic() - self._timeout
        # A Tuner given its own `tuner_id` works under that, but beats under the environment's.
        stray = any(self._heard[name] > deadline for name in self._beating - set(tuner_ids))
        return [
            name
            for name in tuner_ids
            if self._heard[name] < deadline and (name in self._beating or not stray)
        ]


def serve(oracle: Any, on_tick: Callable[[], None]) -> None:
    """keras-tuner's chief, but it leaves promptly and lets its last answers arrive."""
    import grpc
    from keras_tuner.src import protos
    from keras_tuner.src.distribute.oracle_chief import OracleServicer

    # With gRPC's default, a second chief would silently share the port.
    server = grpc.server(futures.ThreadPoolExecutor(1), options=[("grpc.so_reuseport", 0)])
    servicer = OracleServicer(oracle)
    protos.get_service_grpc().add_OracleServicer_to_server(servicer, server)
    server.add_insecure_port("{KERASTUNER_ORACLE_IP}:{KERASTUNER_ORACLE_PORT}".format(**os.environ))
    server.start()
    try:
        while not servicer.stop_triggered or oracle.tuner_ids:
            time.sleep(0.2)
            on_tick()
        time.sleep(1)  # as keras-tuner's does, for workers that ask for the best trials
    finally:
        server.stop(grace=5).wait()
