"""The coordinates of a loss curve against its clean band, for inline SVG."""

from collections.abc import Iterable, Sequence

_LEFT, _RIGHT, _TOP, _BOTTOM = 44.0, 352.0, 10.0, 170.0
# Beyond this many heights of the band, a loss is marked at the top. The band would otherwise shrink to a line.
_HEADROOM = 4.0


class Plot:
    """Attributes:
    off_scale: Where losses that are too large to draw, or not finite, are marked.
    """

    left, right, top, bottom = _LEFT, _RIGHT, _TOP, _BOTTOM

    def __init__(self, first_step: int, losses: Sequence[float | None], clean: Sequence[float], width: float) -> None:
        self._steps = len(clean)
        self._low, high = min(clean) - width, max(clean) + width
        ceiling = high + _HEADROOM * (high - self._low)
        self._high = max([high, *(loss for loss in losses if loss is not None and loss <= ceiling)])
        self.clean = self._points(enumerate(clean))
        upper, lower = ([(step, loss + side * width) for step, loss in enumerate(clean)] for side in (1, -1))
        self.band = self._points(upper + lower[::-1])
        self.curve = self._points((step, ceiling if loss is None else loss) for step, loss in enumerate(losses))
        self.off_scale = [round(self._x(step), 1) for step, loss in enumerate(losses) if loss is None or loss > ceiling]
        self.x_ticks = [(self._x(step), first_step + step) for step in (0, self._steps // 2, self._steps - 1)]
        levels = (self._low, (self._low + self._high) / 2, self._high)
        self.y_ticks = [(self._y(level), f"{level:.3g}") for level in levels]

    def _x(self, step: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * step / (self._steps - 1)

    def _y(self, loss: float) -> float:
        share = (loss - self._low) / ((self._high - self._low) or 1.0)
        return _BOTTOM - (_BOTTOM - _TOP) * min(max(share, 0.0), 1.0)

    def _points(self, points: Iterable[tuple[int, float]]) -> str:
        return " ".join(f"{self._x(step):.1f},{self._y(loss):.1f}" for step, loss in points)
