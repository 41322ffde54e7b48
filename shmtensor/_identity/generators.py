"""The global random number generators, for telling whether a call drew from them."""

import sys


def random_state() -> object:
    """A snapshot that equals an earlier one only if no global generator has moved since."""
    states: list[object] = []
    if "random" in sys.modules:
        states.append(sys.modules["random"].getstate())
    if "numpy" in sys.modules:
        # NumPy imports `numpy.random` on first use. This makes that happen before the snapshot.
        state = sys.modules["numpy"].random.get_state(legacy=False)
        states.append(_comparable(state))
    torch = sys.modules.get("torch")
    if torch is not None:
        states.append(torch.default_generator.get_state().numpy().tobytes())
    return states


def _comparable(state: object) -> object:
    if isinstance(state, dict):
        return [_comparable(value) for value in state.values()]
    return state.tobytes() if hasattr(state, "tobytes") else state
