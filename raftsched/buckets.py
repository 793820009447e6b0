"""The buckets of the Prometheus histograms that nodes and workers export."""

# Prometheus knows only which bucket a quantile is in, so from a second to an hour no bound is more
# than half as much again as the one before. None has over two significant digits, because that is
# how finely a node counts.
# fmt: off
BOUNDS_S = (
    0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
    1, 1.5, 2, 2.5, 3.5, 5, 7.5, 10, 15, 20, 30, 45,
    60, 90, 120, 180, 270, 400, 600, 900, 1200, 1800, 2700,
    3600, 7200, 18_000, 36_000, 72_000,
)
# fmt: on
