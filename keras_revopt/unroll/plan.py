"""Choosing the cheapest way back through a run that fits a memory budget."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from keras_revopt.unroll import binomial

STRATEGIES = ("auto", "reversible", "checkpointed", "stored")
MOST_REPLAYS = 32
_DEFAULT_BYTES, _DEFAULT_STATES = 128 * 2**20, 16
_CHUNK_BYTES, _CHUNK_STEPS = 16 * 2**20, 256
# Costs in training steps: of going back through one, of fixed point, and of a call from Python.
_BACKWARD, _FIXED_POINT, _CALL = 3.0, 1.05, 0.5


@dataclass(frozen=True)
class Plan:
    """Cut the run into leaves of `leaf` steps, and keep up to `slots` snapshots between them.

    Attributes:
        chunk: How many states one record holds; `None` where leaves are reversed exactly.
        needs: The most bytes held at once.
    """

    steps: int
    leaf: int
    slots: int
    chunk: int | None
    needs: int
    cost: float = 0.0

    @property
    def leaves(self) -> int:
        return -(-self.steps // self.leaf)

    @property
    def strategy(self) -> str:
        if self.chunk is None:
            return "reversible"
        return "stored" if self.leaves == 1 else "checkpointed"

    def actions(self) -> np.ndarray:
        """`binomial.schedule`, in steps."""
        actions = binomial.schedule(self.leaves, self.slots).copy()
        actions[:, :2] = np.minimum(actions[:, :2].astype(np.int64) * self.leaf, self.steps)
        return actions


@dataclass(frozen=True)
class Planner:
    """The sizes that a plan follows from.

    Attributes:
        state: The bytes of one state in floating point.
        exact_state: The same in fixed point.
        longest: The most steps that one chunk may take.
    """

    steps: int
    state: int
    exact_state: int
    longest: int

    def choose(self, strategy: str, budget: int | None, tape: np.ndarray | None) -> Plan:
        """The cheapest plan.

        Args:
            tape: `[steps + 1]`, the bytes that exact reversal keeps up to each step; `None` if the
                run cannot be reversed.
        """
        leaves = list(self._leaves(strategy, tape))
        least = min(leaf.needs + self._fewest_slots(leaf) * self._snapshot(leaf) for leaf in leaves)
        if budget is not None and budget < least:
            raise ValueError(
                f"No plan for {self.steps:,} steps of this model fits in `memory_budget`. "
                f"Received: memory_budget={budget}, strategy={strategy!r}. The least that would "
                f"do is {least} bytes."
            )
        room = max(self._default_budget(strategy), least) if budget is None else budget
        plans = filter(None, (self._filled(leaf, room) for leaf in leaves))
        return min(plans, key=lambda plan: (plan.cost, plan.needs))

    def fallback(self, budget: int | None) -> Plan:
        """The plan for when exact reversal fails. A right answer comes before the budget."""
        try:
            return self.choose("auto", budget, None)
        except ValueError:
            leaves = self._leaves("auto", None)
            least = min(leaf.needs + self._fewest_slots(leaf) * self.state for leaf in leaves)
            return self.choose("auto", least, None)

    def stores_everything(self, budget: int | None) -> bool:
        """Whether the cheapest plan of all fits, so that no other needs to be weighed."""
        room = self._default_budget("auto") if budget is None else budget
        return self._stored_leaf(self.steps).needs <= room

    def _default_budget(self, strategy: str) -> int:
        default = max(_DEFAULT_BYTES, _DEFAULT_STATES * self.state)
        if strategy == "checkpointed":
            return min(default, int(2 * self.steps**0.5 + 2) * self.state)
        return default

    def _leaves(self, strategy: str, tape: np.ndarray | None) -> Iterator[Plan]:
        """Plans with no snapshots yet, for a spread of leaf lengths."""
        if strategy == "stored":
            yield self._stored_leaf(self.steps)
            return
        counts = {*range(1, 25), *np.geomspace(1, self.steps, 48).round().astype(int).tolist()}
        for length in {-(-self.steps // count) for count in counts}:
            if tape is None or strategy == "auto":
                yield self._stored_leaf(length)
            if tape is not None:
                largest = np.diff(np.append(tape[::length], tape[-1])).max()
                yield Plan(self.steps, length, 0, None, int(largest) + self.exact_state)

    def _stored_leaf(self, length: int) -> Plan:
        most = max(min(_CHUNK_BYTES // self.state, _CHUNK_STEPS, self.longest), 1)
        chunks = -(-length // most)
        chunk = -(-length // chunks)
        return Plan(self.steps, length, 0, chunk, chunks * chunk * self.state)

    def _snapshot(self, plan: Plan) -> int:
        return self.exact_state if plan.chunk is None else self.state

    def _fewest_slots(self, plan: Plan) -> int:
        slots = min(plan.leaves - 1, 1)
        while binomial.replays(plan.leaves, slots) > MOST_REPLAYS:
            slots += 1
        return slots

    def _filled(self, plan: Plan, room: int) -> Plan | None:
        slots = min((room - plan.needs) // self._snapshot(plan), plan.leaves - 1)
        if slots < self._fewest_slots(plan):
            return None
        runs = binomial.forward_runs(plan.leaves, slots)
        last = self.steps - (plan.leaves - 1) * plan.leaf
        cost = ((runs - 1) * plan.leaf + last) + _BACKWARD * self.steps + _CALL * runs
        cost *= _FIXED_POINT if plan.chunk is None else 1.0
        return replace(
            plan, slots=slots, needs=plan.needs + slots * self._snapshot(plan), cost=cost
        )
