"""The default synthetic cohort matches the published cohort's summary statistics."""

import numpy as np
import pytest

import chariot
from chariot.synthetic.tables import simulate_tables

SEXES = ("female", "male")
# The 5th, 25th, 50th, 75th and 95th centiles, for each of SEXES.
PUBLISHED_CENTILES = {
    "age": ([18, 25, 34, 49, 73], [18, 25, 35, 48, 69]),
    "sbp": ([99, 110, 120, 131, 150], [105, 120, 130, 139, 155]),
    "bmi": ([19.1, 21.6, 24.2, 28.3, 36.6], [19.8, 22.8, 25.4, 28.5, 34.5]),
    "nonhdl": ([2.1, 2.9, 3.6, 4.4, 5.7], [2.1, 3.05, 3.8, 4.5, 5.7]),
}
# The percentage of patients for whom each pandas expression is true, for each of SEXES.
PUBLISHED_PERCENTAGES = {
    "sbp.isna()": (21, 42),
    "bmi.isna()": (36, 47),
    "nonhdl.isna()": (83, 83),
    "smoking.isna()": (8.3, 16),
    "ethnicity.isna()": (12, 21),
    "smoking == 'never'": (53, 42),
    "smoking == 'ex'": (19, 18),
    "smoking == 'current'": (19, 23),
    "ethnicity == 'white'": (71, 63),
    "ethnicity == 'black african'": (2.6, 2.4),
    "ethnicity == 'chinese'": (1.7, 1.2),
    "ethnicity == 'indian'": (2.7, 2.8),
    "ethnicity == 'other ethnic'": (4.9, 4.5),
    "ethnicity == 'pakistani'": (1.4, 1.6),
    "diabetes == 'type2'": (2.1, 2.5),
    "region == 'London'": (24, 24),
    "region == 'North East'": (3, 3),
    "statins": (3.2, 3.5),
    "antihypertensives": (8.0, 6.6),
    "hypertension": (8.5, 7.4),
    "fhcvd": (7.1, 5.6),
    "migraine": (7.1, 2.9),
    "smi": (1.5, 1.4),
    "postnatal_depression": (1.3, 0),
    "impotence": (0, 4.0),
    "caltime == 0": (33, 33),
}


@pytest.fixture(scope="module")
def tables(make_config):
    return simulate_tables(make_config())


@pytest.fixture(scope="module", params=[0, 1], ids=SEXES)
def sex_index(request):
    """The index in `SEXES` of the sex under test."""
    return request.param


@pytest.fixture(scope="module")
def patients(tables, sex_index):
    """Return the simulated patients of one sex, with their true ten-year `risk`."""
    sex_mask = tables.patients.sex == SEXES[sex_index]
    return tables.patients.assign(risk=tables.truth.risk_3652)[sex_mask]


@pytest.mark.parametrize("variable", PUBLISHED_CENTILES)
def test_centiles_match_published_cohort(patients, sex_index, variable):
    actual = patients[variable].quantile([0.05, 0.25, 0.5, 0.75, 0.95])
    assert actual.tolist() == pytest.approx(PUBLISHED_CENTILES[variable][sex_index], rel=0.08)


@pytest.mark.parametrize("expression", PUBLISHED_PERCENTAGES)
def test_percentage_matches_published_cohort(patients, sex_index, expression):
    """The percentage of patients who satisfy `expression` is within 20% of the published value."""
    actual = 100 * patients.eval(expression, engine="python").mean()
    assert actual == pytest.approx(PUBLISHED_PERCENTAGES[expression][sex_index], rel=0.2)


def test_event_rates_and_follow_up_match_published_cohort(tables, patients, sex_index):
    event_count = (patients.event == 1).sum()
    person_years = patients.time.sum() / 365.25
    exposure_changes = tables.changes.merge(patients[["patid", "time"]]).query("0 < day < time")
    sources = ("primary_care", "hospital", "death_record")
    actual = [
        1000 * event_count / person_years,  # events per 1,000 person-years
        person_years / len(patients),  # mean follow-up in years
        1 + len(exposure_changes) / len(patients),  # treatment intervals per patient
        # The proportion of events that each source records.
        *((patients[f"event_{source}"] == 1).sum() / event_count for source in sources),
    ]
    # The published values of the six quantities above, for women and for men.
    expected = ([4.91, 6.20, 2.37, 0.734, 0.623, 0.173], [6.54, 6.36, 2.15, 0.759, 0.681, 0.169])
    assert actual == pytest.approx(expected[sex_index], rel=0.2)


def test_concordance_matches_published_cohort(patients, sex_index):
    """The true risk's C-index is near the published 0.874 for women and 0.859 for men."""
    actual = chariot.concordance(patients.time, patients.event, patients.risk).estimate
    assert actual == pytest.approx((0.874, 0.859)[sex_index], abs=0.02)


def test_competing_event_rate_increases_with_age(patients):
    """The rate of death from other causes (event 2) more than doubles with each age band."""
    age_bands = patients.assign(died=patients.event == 2).groupby(
        np.digitize(patients.age, [40, 55, 70])
    )
    rates = (age_bands.died.sum() / age_bands.time.sum()).to_numpy()
    assert (rates[1:] > 2 * rates[:-1]).all()
