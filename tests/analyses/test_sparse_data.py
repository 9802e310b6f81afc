"""Summaries and predictions where a few patients are extreme, or a term is aliased."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chariot
from chariot.analyses.descriptive_statistics import count_out_of_range, tabulate_characteristics
from chariot.analyses.families.registry import develop_equation
from chariot.analyses.hazard_ratios import summarise_regression
from chariot.analyses.schemas import CHARACTERISTICS, COEFFICIENTS, HAZARD_RATIOS
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.inputs.preparation import validate_cohort
from chariot.cohort.patients import format_group_label
from chariot.disclosure.primary import suppress_and_round
from chariot.models.study_model import ModelProvenance, StudyModel
from chariot.names import build_file_stems
from chariot.study.loading import load_study

PATIENT_COUNT = 4000


@pytest.fixture(scope="module")
def patients():
    """Return a cohort whose hazard increases with age and with a skewed count, `nodes`."""
    rng = np.random.default_rng(0)
    age = rng.uniform(35, 80, PATIENT_COUNT).round()
    nodes = rng.geometric(0.25, PATIENT_COUNT) - 1
    failure = rng.exponential(20_000 / np.exp(0.05 * (age - 57) + 0.08 * nodes))
    censoring = rng.uniform(200, 6000, PATIENT_COUNT)
    return pd.DataFrame(
        {
            "patid": range(PATIENT_COUNT),
            "time": np.ceil(np.minimum(failure, censoring)),
            "event": 1 * (failure < censoring),
            "age": age,
            "nodes": nodes,
        }
    )


class FittedCohort:
    """A Cox model fitted to `patients`, with its summary tables.

    `columns` declares predictors besides age and nodes; each is continuous unless it sets `type`.
    """

    def __init__(self, patients, formula, **columns):
        """Fit `formula` to all patients together, as the single group "all".

        Each keyword in `columns` declares a predictor besides `age` and `nodes`. Its value is a
        dict of the predictor's settings, and `{}` declares a plain numeric predictor.
        """
        declarations = {"age": {"range": [36, 90]}, "nodes": {}} | columns
        self.study = study = load_study(
            {
                "data": {"patients": "unused.csv"},
                "by": [],
                "predictors": [
                    {"name": name, "type": "number"} | overrides
                    for name, overrides in declarations.items()
                ],
                "model": {"formula": formula, "calendar_time": None},
                "validation": {"subgroups": []},
            }
        )
        errors, groups = validate_cohort((patients, None, None), study, sample_only=True)
        assert errors == []
        self.cohort = groups["all"]
        self.equation = develop_equation(
            ImputedCohort.from_observed(self.cohort), study, "all"
        ).equation
        self.tables = summarise_regression(self.equation, self.cohort, study, "all")


def build_five_patient_mask(patients):
    """Return a mask of three patients with an event and two without."""
    event_indices = patients.index[patients.event == 1][:3]
    return patients.index.isin([*event_indices, *patients.index[patients.event == 0][:2]])


def test_hazard_ratios_use_most_common_level_when_reference_is_rare(patients):
    """The reference site a has only five patients, so hazard ratios use the most common site, b.

    The model's coefficients still use a as the reference. Site has no true effect, so the
    confidence interval for c against b contains 1.
    """
    site = np.where(build_five_patient_mask(patients), "a", np.where(patients.index % 3, "b", "c"))
    levels = {"type": "category", "levels": list("abc")}
    fit = FittedCohort(patients.assign(site=site), "age + site", site=levels)
    assert fit.equation.terms.column_names == ["age", "siteb", "sitec"]
    ratios = fit.tables[HAZARD_RATIOS].drop_duplicates("contrast").set_index("contrast")
    assert ratios.lower["site: c against b"] < 1 < ratios.upper["site: c against b"]


def test_mean_determined_by_few_patients_is_not_published(patients):
    """Disclosure control suppresses a mean that could reveal the values of a few patients.

    The predictor `earlier` is nonzero for only five patients, and `dose` for only one.
    """
    sparse_patients = patients.assign(
        earlier=1 * build_five_patient_mask(patients), dose=37.5 * (patients.index == 7)
    )
    numeric = {"type": "number"}
    fit = FittedCohort(sparse_patients, "age + earlier + dose", earlier=numeric, dose=numeric)
    # The model normally stores means as defaults for missing inputs. Here it must store 0 instead.
    defaults = fit.equation.typical.values
    assert {*defaults["dose"], *defaults["earlier"]} == {0}
    exact = tabulate_characteristics(fit.cohort, fit.study, "all").assign(group="Everyone")
    assert exact.set_index("variable")["mean"]["dose"] == 37.5 / PATIENT_COUNT
    released = suppress_and_round(exact, CHARACTERISTICS, fit.study.disclosure)
    released = released.set_index("variable")
    assert released.loc[["earlier", "dose"], ["mean", "sd"]].isna().all(axis=None)
    assert released["mean"]["age"] == patients.age.mean()


@pytest.mark.parametrize(
    ("schema", "column"),
    [(COEFFICIENTS, "term"), (HAZARD_RATIOS, "contrast")],
    ids=["coefficients", "hazard ratios"],
)
def test_aliased_term_is_reported_as_not_estimable(patients, schema, column):
    """The predictor `twice` is 2 × `nodes`, so it is collinear and has no estimate."""
    fit = FittedCohort(
        patients.assign(twice=2 * patients.nodes), "age + nodes + twice", twice={"type": "number"}
    )
    table = fit.tables[schema]
    is_aliased = table[column].str.startswith("twice")
    assert is_aliased.any()
    assert (table.estimate.isna() == is_aliased).all()
    assert (table.note[is_aliased] == "not estimable").all()


def test_log_of_skewed_predictor_has_finite_contrast(patients):
    """`marker` is positive but highly skewed, with values near 0.

    The model takes log(marker) of the two values that its hazard ratio compares, and of the default
    that replaces a missing marker. All of these must therefore be positive.
    """
    marker = 1 + np.random.default_rng(1).lognormal(3, 3.3, PATIENT_COUNT).clip(0, 3000).round()
    fit = FittedCohort(
        patients.assign(marker=marker / 1e5), "age + log(marker)", marker={"type": "number"}
    )
    assert np.isfinite(fit.tables[HAZARD_RATIOS].estimate).all()
    assert min(fit.equation.typical.values["marker"]) > 0


def test_out_of_range_values_are_counted(patients):
    """The declared range of age is 36 to 90, but the simulated ages start at 35."""
    fit = FittedCohort(patients, "age")
    table = count_out_of_range(fit.cohort, fit.study, "all")
    assert table.to_numpy().tolist() == [["age", "36 to 90", (patients.age < 36).sum()]]


def test_far_extrapolation_raises_and_near_extrapolation_adds_note(patients):
    """`nodes` averages 3 in development, so 35 is a mild extrapolation and 400 an extreme one."""
    fit = FittedCohort(patients, "age + nodes")
    model = StudyModel(
        title="",
        source=ModelProvenance(description="", synthetic=False),
        predictors=fit.study.predictors,
        calendar=None,
        offsets={},
        interventions={},
        equations={"all": fit.equation},
    )
    people = pd.DataFrame({"age": 60, "nodes": [3, 35, 400]})
    notes = chariot.predict(model, people[:2], notes=True).notes
    assert notes.str.contains("extrapolation").tolist() == [False, True]
    with pytest.raises(chariot.InputError, match=r"row 3, column nodes: .*far outside"):
        chariot.predict(model, people)


@given(st.lists(st.text("<>+-_ aA1é/", max_size=4), min_size=1, max_size=8))
def test_file_stems_are_unique_for_any_labels(labels):
    """File names built from arbitrary labels are non-empty, safe, and distinct ignoring case."""
    stems = build_file_stems(labels)
    assert len({stem.casefold() for stem in stems}) == len(labels)
    assert all(stems)
    # Safe means only letters, digits and underscores. The prefix "x" permits a leading digit.
    assert all(f"x{stem}".isidentifier() for stem in stems)


def test_levels_differing_only_by_symbol_form_distinct_groups():
    """ "<65" and ">65" must remain separate strata, although file names cannot contain < or >."""
    band = {"name": "band", "type": "category", "levels": ["<65", ">65"]}
    settings = {"model": {"calendar_time": None}, "validation": {"subgroups": []}}
    study = load_study({"by": ["sex", "band"], "predictors": [band], **settings})
    assert [format_group_label(study, group) for group in study.groups] == [
        *("Women, <65", "Women, >65", "Men, <65", "Men, >65")
    ]
