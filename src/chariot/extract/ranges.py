"""SQL tests of whether a laboratory result, exact or a bound such as ">60", is in a range."""

from chariot.extract.database import to_sql_literal

# A censored result such as ">60" is assumed to lie within this factor of its bound, where the far
# limit of the range may be a clinical threshold. It is then in [0, 200], but not certainly in [0,
# 90].
BOUND_FACTOR = 2
# The smaller factor used where the upper limit is only a plausibility limit, as in [47.5, 200].
PLAUSIBILITY_FACTOR = 1.1
# A range whose limits have at most this ratio is a band between two thresholds, as [60, 90] is.
MAX_BAND_RATIO = 1.6


def build_range_test(value_sql: str, valid_range: tuple[float, float] | None) -> str:
    """Return SQL for `low < value < high`, or `true` if `valid_range` is None."""
    if valid_range is None:
        return "true"
    low, high = _format_limits(valid_range)
    return f"{value_sql} > {low} AND {value_sql} < {high}"


def build_threshold_test(value_sql: str, valid_range: tuple[float, float]) -> str:
    """Return SQL for whether a laboratory result is inside the open interval `valid_range`.

    The column `operator` is NULL for an exact result. Otherwise the result is censored, as in
    ">60", and is treated as an interval that must lie wholly inside `valid_range`. With a
    `BOUND_FACTOR` of 2, ">60" means 60 to 120, and "<60" means 30 to 60.
    """
    low, high = _format_limits(valid_range)
    # In a wide range such as (47.5, 200), the upper limit only rejects implausible values. ">100"
    # should count as inside it, so a smaller factor applies: ">100" then means 100 to 110.
    is_wide_range = 0 < valid_range[0] < valid_range[1] / MAX_BAND_RATIO
    upper_factor = PLAUSIBILITY_FACTOR if is_wide_range else BOUND_FACTOR
    is_under_high = f"{value_sql} * {upper_factor} < {high}"
    is_in_range = build_range_test(value_sql, valid_range)
    is_over_low = f"{value_sql} / {BOUND_FACTOR} > {low}"
    return f"""CASE WHEN operator IS NULL THEN {is_in_range}
        WHEN operator = '>' THEN {value_sql} >= {low} AND {value_sql} < {high} AND {is_under_high}
        WHEN operator = '>=' THEN {is_in_range} AND {is_under_high}
        WHEN operator = '<' THEN {value_sql} > {low} AND {value_sql} <= {high} AND {is_over_low}
        WHEN operator = '<=' THEN {is_in_range} AND {is_over_low} END"""


def build_out_of_range_test(value_sql: str, valid_range: tuple[float, float]) -> str:
    """Return SQL for whether a test result is certainly outside the open interval `valid_range`.

    The column `operator` is NULL for an exact result, and otherwise marks a bound such as ">60".
    """
    low, high = _format_limits(valid_range)
    return f"""CASE WHEN operator IS NULL THEN NOT ({build_range_test(value_sql, valid_range)})
        WHEN operator IN ('>', '>=') THEN {value_sql} >= {high}
        WHEN operator IN ('<', '<=') THEN {value_sql} <= {low} END"""


def _format_limits(valid_range: tuple[float, float]) -> list[str]:
    return [to_sql_literal(float(limit)) for limit in valid_range]
