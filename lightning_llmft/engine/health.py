"""Whether the run could go on from the live state. docs/architecture.md draws the transitions."""

import logging
from enum import Enum

_log = logging.getLogger(__name__)


class StateHealth(Enum):
    GOOD = "good"
    DAMAGED = "known to be wrong"
    REWOUND = "restored to an earlier step"


class Health:
    """Only a good state is ever saved."""

    def __init__(self) -> None:
        self.state = StateHealth.GOOD

    @property
    def is_good(self) -> bool:
        return self.state is StateHealth.GOOD

    def damage(self) -> None:
        self._become(StateHealth.DAMAGED)

    def rewind(self) -> None:
        """A snapshot has been restored."""
        self._become(StateHealth.REWOUND)

    def arrive(self) -> None:
        """The restored state, or what was run from it, is the run's present now."""
        assert self.state is not StateHealth.DAMAGED, "only a snapshot can heal a damaged state"
        self._become(StateHealth.GOOD)

    def overrule(self) -> None:
        """The user has asked to go on with whatever there is."""
        self._become(StateHealth.GOOD)

    def _become(self, state: StateHealth) -> None:
        _log.debug("the state was %s, and is %s", self.state.value, state.value)
        self.state = state
