"""The global random number generators, for telling whether a call drew from them."""

import random
import sys
from typing import Any


def random_state() -> object:
    """A snapshot that equals an earlier one only if no global generator has moved since."""
    states: list[object] = [random.getstate()]
    if "numpy" in sys.modules:
        # NumPy imports `numpy.random` on first use. This makes that happen before the snapshot.
        state = sys.modules["numpy"].random.get_state(legacy=False)
        states.append(_comparable(state))
    torch = sys.modules.get("torch")
    if torch is not None:
        states.append(state_of(torch.default_generator))
    return states


def state_of(generator: Any) -> object:
    """As `random_state`, for one generator of `random`, NumPy or torch."""
    if hasattr(generator, "bit_generator"):
        return _comparable(generator.bit_generator.state)
    if hasattr(generator, "_bit_generator"):
        return _comparable(generator.get_state(legacy=False))
    if hasattr(generator, "getstate"):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    return generator.get_state().numpy().tobytes()


def _comparable(state: object) -> object:
    if isinstance(state, dict):
        return [_comparable(value) for value in state.values()]
    return state.tobytes() if hasattr(state, "tobytes") else state


def waiting_seeds(device_module: Any) -> set[int]:
    """The seeds that `torch.cuda` or `torch.xpu` keeps for when its devices are first used.

    `torch.manual_seed` leaves one with both. That is torch's only record of having been seeded.
    """
    tracker = getattr(device_module, "_lazy_seed_tracker", None)
    calls = [call[0] for call in tracker.get_calls() if call] if tracker else []
    values = [cell.cell_contents for call in calls for cell in call.__closure__ or ()]
    return {value % 2**64 for value in values if type(value) is int}
