"""The workflow on the PBC cohort of 418 patients, in which stage I has only two deaths."""

import pandas as pd
import pytest

import chariot

STAGES = ["I", "II", "III", "IV"]
# 5-year risks by stage from R's survival::coxph, to 3 decimals (reference: families/README.md).
COXPH_RISKS = [0.056, 0.159, 0.233, 0.514]


def test_risks_by_stage_match_coxph(reference_directory, create_study_directory):
    """The exact (internal) model's 5-year risks match those of R's coxph.

    The disclosure-controlled (released) model gives no risk for stage I, which has too few deaths.
    """
    study = create_study_directory(
        data={"patients": str(reference_directory / "families/pbc.csv")},
        predictors=[{"name": "stage", "type": "category", "levels": STAGES}],
        model={"formula": "stage", "competing_events": "censor"},
        imputation={"method": "complete_cases"},
        split={"design": "bootstrap"},
        bootstrap={"samples": 10},
        validation={"years": [5]},
    )
    study.run()
    people = pd.DataFrame({"stage": STAGES})
    internal_risks, released_risks = (
        chariot.predict(study.path / "results" / path, people, years=5).risk
        for path in ("patient_level/main/model/model.json", "release/model.json")
    )
    assert internal_risks.tolist() == pytest.approx(COXPH_RISKS, abs=5e-4)
    assert released_risks.isna().tolist() == [True, False, False, False]
    assert released_risks[1:].tolist() == pytest.approx(internal_risks[1:].tolist())
    assert "No risk is given where stage is I" in (study.release / "report.html").read_text()
