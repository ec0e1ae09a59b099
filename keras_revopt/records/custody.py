"""Who runs each trial, and what becomes of the trials of a process that died."""

import logging
import threading
import time
from pathlib import Path
from typing import Any

from keras_revopt.records import leases
from keras_revopt.records.ledger import Ledger
from keras_revopt.records.trial import FAILED, RUNNING, STOPPED

logger = logging.getLogger(__name__)
MAX_CRASHES = 5  # A trial that has taken this many processes with it is probably the cause.
WAITING: dict[str, Any] = {
    "owner": None,
    "status": RUNNING,
    "metrics": {},
    "standard_errors": {},
    "gradients": {},
    "curve": [],
    "message": None,
    "finished": None,
}


class Custody:
    """Use inside `ledger.writing()`."""

    def __init__(self, ledger: Ledger, directory: Path | None) -> None:
        self._ledger, self._directory = ledger, directory
        self._lease: leases.Lease | None = None

    def name(self) -> str:
        """What stands for this process as a trial's owner."""
        if self._directory is None:
            return "memory"
        self._lease = leases.take(self._directory, set(self._ledger.owners.values()))
        return self._lease.name

    def _fates(self) -> dict[str | None, str]:
        others = set(self._ledger.owners.values()) - {self.name()}
        return {o: leases.probe(self._directory, o) for o in others if o and self._directory}

    def unattended(self) -> list[int]:
        """The running trials that no other process or thread holds, bar those lost in a crash."""
        fates = self._fates()
        threads = self._lease.threads if self._lease else {}
        others = set(threading.enumerate()) - {threading.current_thread()}
        return [
            number
            for number, owner in self._ledger.owners.items()
            if owner
            and fates.get(owner, leases.GONE) == leases.GONE
            and threads.get(number) not in others
        ]

    def hold(self, numbers: list[int]) -> None:
        """Notes that this thread is at work on these trials."""
        if self._lease:
            self._lease.threads.update(dict.fromkeys(numbers, threading.current_thread()))

    def reclaim(self, count: int) -> tuple[list[int], int]:
        """Takes over up to `count` trials that were released or whose process crashed.

        Returns their numbers, and how many others the space no longer holds. Those are withdrawn:
        they lose their start, and with it their share of the budget.
        """
        ledger, fates = self._ledger, self._fates()
        taken: list[int] = []
        withdrawn = 0
        for number, owner in sorted(ledger.owners.items()):
            if len(taken) == count or (owner and fates.get(owner) != leases.CRASHED):
                continue
            crashes = ledger.crashes[number] + bool(owner)
            event: dict[str, Any] = {"trial": number, "crashes": crashes, "finished": time.time()}
            if crashes >= MAX_CRASHES:
                event |= {"status": FAILED, "message": f"Its process died {crashes} times."}
                logger.warning("Trial %d failed. %s", number, event["message"])
            elif (parameters := self._runnable(ledger.trials[number].parameters)) is None:
                event |= {"status": STOPPED, "message": "The space changed before it finished."}
                event["started"] = None
                withdrawn += ledger.trials[number].started is not None
            else:
                event |= WAITING | {"owner": self.name(), "started": time.time()}
                if parameters != ledger.trials[number].parameters:
                    event["parameters"] = parameters
                logger.info("Trial %d did not finish and is handed out again.", number)
                taken.append(number)
            ledger.store.append(event)
        return taken, withdrawn

    def _runnable(self, parameters: dict[str, Any]) -> dict[str, Any] | None:
        space = self._ledger.space
        try:
            return space.check(space.restate(parameters))
        except ValueError:
            return None
