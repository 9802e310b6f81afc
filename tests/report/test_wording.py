"""The report of a user-defined study describes that study, and its figures fit their axes."""

import html
import re

import numpy as np
import pandas as pd
import pytest

import chariot
from chariot.plotting import (
    CLIPPED_INTERVAL_LABEL,
    create_figure,
    create_panels,
    freeze_layout,
    mark_clipped_intervals,
    use_journal_style,
)

REGION_PROPORTIONS = {"north": 0.35, "east": 0.35, "south": 0.285, "isles": 0.015}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Develop a model and export its report; return the output directory and the patients.

    The first horizon, 7 days, has too few events to estimate performance. The subgroups merge
    two regions under a name that contains an HTML tag, to test escaping.
    """
    rng = np.random.default_rng(1)
    size = 2000
    year = rng.integers(1984, 1993, size)
    score = rng.normal(size=size)
    time = rng.exponential(40 / np.exp(0.7 * score))
    patients = pd.DataFrame(
        {
            "time": time.clip(max=6),
            "event": 1 * (time < 6),
            "year": year,
            "score": score,
            "region": rng.choice(
                list(REGION_PROPORTIONS), size, p=list(REGION_PROPORTIONS.values())
            ),
        }
    )
    subgroup = {"by": "region", "join": {"<b>Upland": ["north", "east"]}}
    results = chariot.develop(
        patients,
        "score + year + region",
        data={"time_unit": "years"},
        split={"design": "bootstrap"},
        bootstrap={"samples": 3},
        validation={"years": [0.02, 1], "threshold": 0.025, "subgroups": [subgroup]},
    )
    directory = tmp_path_factory.mktemp("custom_study") / "release"
    results.release(directory)
    return directory, patients


@pytest.fixture(scope="module")
def report_text(release):
    """Return the text of the report's body, without HTML tags."""
    page = (release[0] / "report.html").read_text().partition("<body>")[2]
    return html.unescape(re.sub(r"<[^>]*>", " ", page))


def test_report_omits_text_that_does_not_apply_to_study(report_text):
    """This study has no competing deaths, no source paper and no stratification by sex."""
    assert not re.findall(r"other death|the paper's|Table \d|\(Everyone|\b1 years", report_text)


def test_year_has_no_thousands_separator_and_threshold_is_not_rounded(report_text):
    """The median of the predictor `year` is printed as 1988, and a 2.5% risk threshold in full."""
    assert "1988 (1986 to 1990)" in report_text
    assert "1,988" not in report_text
    assert "Refits that cross 2.5%" in report_text


def test_calibration_is_reported_only_at_estimable_horizons(report_text):
    """The study has horizons of 0.02 years and 1 year. The first has too few events."""
    assert re.search(r"We assessed calibration [^.]* at 1 year\.", report_text)
    assert "At 7 days we could not estimate" in report_text
    assert "Some measures were not estimable: at 7 days" in report_text


def test_subgroup_merges_levels_and_small_level_is_listed_but_not_plotted(release, report_text):
    """The study merges the regions north and east into one subgroup, named "<b>Upland".

    The region `isles` has very few patients, so its calibration panel has a note and no curve.
    """
    directory, patients = release
    rows = pd.read_csv(directory / "tables/subgroup_performance.csv")
    rows = rows.query("years == 1 and key == 'observed_over_expected'").set_index("level")
    assert set(rows.index) == {"<b>Upland", "south", "isles"}
    merged_count = patients.region.isin(["north", "east"]).sum()
    # Published counts are rounded to the nearest 10.
    assert rows.patients["<b>Upland"] == pytest.approx(merged_count, abs=5)
    assert "<b>Upland" in report_text  # an unescaped <b> would have been stripped as a tag
    svg = (directory / "figures/subgroup_calibration_everyone_region_1_years.svg").read_text()
    # Only Upland is plotted, with its observed/expected ratio.
    assert svg.count("O/E ") == 1
    # `isles` has a titled panel, but too few events for an estimate.
    assert svg.count(">isles<") == 1
    assert svg.count("not estimable:") == 1
    # `south` is withheld, because its event count would reveal that of `isles` by subtraction.
    assert svg.count("withheld, as") == 1


def test_interval_outside_axis_limits_is_marked():
    """The second interval reaches 1.4, above the y limit of 1, so it gets a marker at (2, 1)."""
    axes = create_figure(2).add_subplot(xlim=(0, 3), ylim=(0, 1))
    axes.vlines([1, 2], [0.2, 0.2], [0.9, 1.4])
    mark_clipped_intervals(axes)
    assert [(line.get_label(), line.get_xydata().tolist()) for line in axes.lines] == [
        (CLIPPED_INTERVAL_LABEL, [[2, 1]])
    ]


def test_a_long_title_stays_within_the_figure():
    with use_journal_style():
        # Four panels in one row, 1.5 inches tall; the last has a very wide title.
        figure, axes = create_panels(["a", "b", "c", "WWWWWWWWW WWWWWWWWWWW"], 4, 1.5)
        freeze_layout(figure)
        assert axes[-1].get_tightbbox().x1 <= figure.bbox.x1


def test_design_and_methods_describe_same_development_patients(report_text):
    """With bootstrap validation, both sections say that all 2,000 patients were used to fit."""
    assert (
        "developed on all the patients. It was validated by repeating its development"
        in report_text
    )
    assert "developed on all the patients: 2,000 patients" in report_text
