import pytest

from lightning_llmft.engine.health import Health, StateHealth


@pytest.mark.parametrize(
    ("moves", "state"),
    [
        ("", StateHealth.GOOD),
        ("damage", StateHealth.DAMAGED),
        ("rewind", StateHealth.REWOUND),
        ("damage rewind", StateHealth.REWOUND),
        ("damage rewind arrive", StateHealth.GOOD),
        ("damage rewind damage", StateHealth.DAMAGED),
        ("damage overrule", StateHealth.GOOD),
    ],
)
def test_the_transitions(moves, state):
    health = Health()
    for move in moves.split():
        getattr(health, move)()
    assert (health.state, health.is_good) == (state, state is StateHealth.GOOD)


def test_damage_does_not_heal_without_a_snapshot():
    health = Health()
    health.damage()
    with pytest.raises(AssertionError, match="only a snapshot"):
        health.arrive()
