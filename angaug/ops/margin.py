"""The margin, as a value."""

import math
from dataclasses import dataclass
from numbers import Real


@dataclass(frozen=True)
class Margin:
    """The label's logit is ``scale * (cos(m1 * θ + m2) - m3)``; the others' is ``scale * cos θ``.

    Past π the cosine is continued so that it keeps falling. ArcFace is ``m2=0.5, m3=0``, CosFace
    ``m2=0, m3=0.35`` and SphereFace ``m1=1.35, m2=0, m3=0``.
    """

    scale: float = 64.0
    m1: float = 1.0
    m2: float = 0.3  # radians
    m3: float = 0.2

    def __post_init__(self) -> None:
        for name in ("scale", "m1", "m2", "m3"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"margin {name} must be a number, got {value!r}")
        if not 0 < self.scale <= 1024:
            raise ValueError(f"margin scale must be above 0 and at most 1024, got {self.scale}")
        if not 0 < self.m1 < math.inf:
            raise ValueError(f"margin m1 must be above 0 and finite (1 is none), got {self.m1}")
        if not 0 <= self.m2 < math.pi:
            raise ValueError(f"margin m2 must be in radians, from 0 to below pi, got {self.m2}")
        if not 0 <= self.m3 < math.inf:
            raise ValueError(f"margin m3 must be at least 0 and finite, got {self.m3}")
