"""A median with its 95% interval, from the order of the samples alone."""

import math
import statistics


class Estimate:
    def __init__(self, samples):
        ordered = sorted(samples)
        self.median = statistics.median(ordered)
        outside = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))))
        self.low, self.high = ordered[outside], ordered[-1 - outside]

    @classmethod
    def of_ratio(cls, numerators, denominators):
        return cls([above / below for above, below in zip(numerators, denominators, strict=True)])

    def __format__(self, style):
        return f"{self.median:{style}} ({self.low:{style}} to {self.high:{style}})"
