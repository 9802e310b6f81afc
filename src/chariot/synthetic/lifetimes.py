"""True lifetime risks of simulated people, without censoring.

Risk factors drift and new conditions occur as in the cohort. Rates are fixed at the study's last
day, as in a period life table, since no data could identify later rates.
"""

from typing import TYPE_CHECKING

import numpy as np

from chariot.study.synthetic import SyntheticConfig
from chariot.synthetic.cohort import split_range
from chariot.synthetic.conditions import simulate_histories
from chariot.synthetic.days import ANNIVERSARIES, DAYS_PER_YEAR, date_to_caltime
from chariot.synthetic.hazard import (
    DEATH_SLOPE,
    compute_competing_death_rate,
    simulate_untreated_trajectory,
)
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.population import simulate_people

if TYPE_CHECKING:
    import pandas as pd

BATCH_SIZE = 4000


def true_lifetimes(settings: SyntheticConfig, rows: Array, to_age: float = 90) -> pd.DataFrame:
    """Return the true lifetime risk and event-free years of simulated people.

    Values are conditional on each person's simulated risk factor trajectory, with death from other
    causes as a competing event.

    Parameters
    ----------
    settings : SyntheticConfig
        The ``synthetic`` section of the study that generated the cohort.
    rows : ndarray of int
        Zero-based row numbers in the generated ``patients`` table.
    to_age : float, default 90
        Age in years at which follow-up ends.

    Returns
    -------
    DataFrame
        Indexed by ``rows``. ``risk`` and ``years_free`` assume no treatment change after entry.
        ``statin`` and ``statin years_free`` assume a statin from entry for life, at its total
        effect.
    """
    import pandas as pd

    batches = split_range(range(len(rows)), BATCH_SIZE)
    return pd.concat(
        pd.DataFrame(_compute_lifetime_truth(settings, rows[batch], to_age), rows[batch])
        for batch in batches
    )


def _compute_lifetime_truth(
    config: SyntheticConfig, rows: Array, to_age: float
) -> dict[str, Array]:
    """Return the risk and event-free years up to `to_age`, with and without a statin.

    `rows` are the serial numbers of the people to simulate. The hazards of the outcome and of
    competing death are constant within each year of follow-up, and have shape (years, people).
    """
    people = simulate_people(config, rows)
    histories = simulate_histories(people)
    year_count = len(ANNIVERSARIES) - 1
    # `secular_trend` is the hazard ratio per calendar year. Stop that trend, and use the rates of
    # the study's last day throughout life.
    no_trend_config = config.model_copy(update={"secular_trend": 1})
    years_from_origin_to_study_end = date_to_caltime(config.study_end) / DAYS_PER_YEAR
    trend_multiplier = config.secular_trend**years_from_origin_to_study_end
    outcome_hazard = (
        simulate_untreated_trajectory(no_trend_config, people, histories, year_count).daily_hazard
        * DAYS_PER_YEAR
        * trend_multiplier
    )
    elapsed_years = np.arange(year_count)[:, None]
    year_fraction = (to_age - people.age - elapsed_years).clip(0, 1)  # the part before `to_age`
    # The Gompertz death rate is evaluated at the midpoint of each interval.
    death_hazard = compute_competing_death_rate(config, people, histories) * np.exp(
        DEATH_SLOPE * (elapsed_years + year_fraction / 2)
    )
    truth: dict[str, Array] = {}
    for risk_column, years_column, hazard_ratio in (
        ("risk", "years_free", 1),
        ("statin", "statin years_free", config.effects.statin),
    ):
        total_hazard = hazard_ratio * outcome_hazard + death_hazard
        survival_at_year_start = np.exp(
            total_hazard * year_fraction - (total_hazard * year_fraction).cumsum(axis=0)
        )
        event_free_years = (
            survival_at_year_start * -np.expm1(-total_hazard * year_fraction) / total_hazard
        )
        truth[risk_column] = (event_free_years * hazard_ratio * outcome_hazard).sum(axis=0)
        truth[years_column] = event_free_years.sum(axis=0)
    return truth
