"""A resolution in words."""

from collections.abc import Iterable

from nuvit_hf.metrics.fsc import HALF_MAP_THRESHOLD


def reaches_nyquist(curve: Iterable[float], threshold: float = HALF_MAP_THRESHOLD) -> bool:
    """Tell whether an FSC stays above the threshold to its last shell, so that the sampling limits the resolution."""
    return bool(min(curve) >= threshold)


def resolution_text(value: float, is_nyquist: bool, threshold: float = HALF_MAP_THRESHOLD, unit: str = "Å") -> str:
    """State where an FSC falls below the threshold, or that it never does."""
    if is_nyquist:
        return f"{value:.2f} {unit} or better: it reaches Nyquist with the FSC above {threshold}"
    return f"{value:.2f} {unit} at FSC {threshold}"
