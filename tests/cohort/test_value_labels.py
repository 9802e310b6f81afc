"""Interpretation of value labels in Stata and SPSS files."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_array_equal

from chariot.cohort.inputs.type_inference import infer_predictors
from chariot.errors import InputError
from chariot.io.formats import open_source
from chariot.study.cohort import DataConfig

COHORT_SIZE = 60  # the number of rows in `expected_cohort`


def repeat_to_cohort_size(values):
    """Repeat `values` cyclically, to give one value per patient in the test cohort."""
    return np.resize(values, COHORT_SIZE)


@pytest.fixture(params=["dta", "sav"])
def write_labelled_file(request, tmp_path, expected_cohort):
    """Return a function that writes the cohort with value `labels` on the column `name`.

    Any `values` replace that column, repeated to fill every row.
    """

    def write_cohort(name, labels, values=None):
        path = tmp_path / f"cohort.{request.param}"
        frame = (
            expected_cohort
            if values is None
            else expected_cohort.assign(**{name: repeat_to_cohort_size(values)})
        )
        write_file = getattr(pyreadstat, f"write_{request.param}")
        write_file(frame, path, variable_value_labels={name: labels})
        return path

    return write_cohort


def infer_column(path, name):
    """Return the predictor declarations inferred for one column, and any reasons to omit it."""
    source = open_source(path, column_names=[name], name="")
    return infer_predictors(source, [name], DataConfig())


@pytest.mark.parametrize(
    "labels",
    [
        {0: "Alive", 1: "Dead"},
        {0: "0. No", 1: "1. Yes"},
        {0: "No stroke", 1: "Stroke"},
        {0: "Censored", 1: "Non-fatal MI"},
        {0: "Non-case", 1: "Case"},
        {0: "In remission", 1: "Relapse"},
        {0: "Alive or died of other causes", 1: "Cancer death"},
        {1: "Stroke"},
        {0: "Did not die", 1: "Died"},
        {0: "Event-free", 1: "Stroke"},
        {0: "Not readmitted", 1: "Readmitted"},
        {0: "Alive, no event", 1: "Stroke"},
        {0: "None", 1: "Stroke"},
    ],
)
def test_consistent_event_labels_are_accepted_and_logged(
    write_labelled_file, read_cohort, expected_cohort, labels, caplog
):
    """Each set of labels agrees with the default coding: 0 is censored and 1 is the outcome."""
    assert_array_equal(
        read_cohort(write_labelled_file("event", labels)).event, expected_cohort.event
    )
    assert f"1 = {labels[1]!r}" in caplog.text


@pytest.mark.parametrize(
    ("labels", "codes"),
    [
        ({0: "Dead", 1: "Alive"}, [0, 1]),
        ({0: "Yes", 1: "No"}, [0, 1]),
        ({0: "Event", 1: "Censored"}, [0, 1]),
        ({0: "Stroke", 1: "Stroke-free"}, [0, 1]),
        ({0: "Tot", 1: "Lebend"}, [0, 1]),
        ({0: "Died"}, [0, 1]),
        ({0: "Did not survive", 1: "Discharged"}, [0, 1]),
        ({0: "Not alive"}, [0, 1]),
        ({0: "No longer living"}, [0, 1]),
        ({0: "Non-survivor", 1: "Home"}, [0, 1]),
        ({0: "Failed to survive", 1: "Home"}, [0, 1]),
        ({0: "Not censored"}, [0, 1]),
        ({0: "Not disease-free", 1: "Well"}, [0, 1]),
        ({0: "No pulse", 1: "Discharged"}, [0, 1]),
        ({0: "Withdrew", 1: "Completed"}, [0, 1]),
        ({0: "Yes"}, [0, 1]),
        ({1: "Survived"}, [0, 1]),
        ({0: "Alive", 1: "Dead", 2: "Lost to follow-up"}, [0, 1, 2]),
        ({0: "Alive", 1: "Dead", 2: "Unknown"}, [0, 1, 2]),
        ({0: "Alive", 1: "Other death", 2: "Cancer death"}, [0, 1, 2]),
        ({0: "No", 1: "Yes", 2: "No"}, [0, 1, 2]),
    ],
)
def test_ambiguous_or_reversed_event_labels_are_rejected(
    write_labelled_file, read_cohort, labels, codes
):
    """These labels do not confirm the default: 0 censored, 1 outcome and 2 competing event."""
    with pytest.raises(InputError, match=r"labels of column event.*data\.events"):
        read_cohort(write_labelled_file("event", labels, codes))


@pytest.mark.parametrize(
    "codes",
    [["Alive", "Dead", "Non-CVD death"], [1, 0, 2], ["Alive", 0, 2]],
    ids=["labels", "numbers", "mixed"],
)
def test_declared_event_codes_may_be_labels_or_numbers(write_labelled_file, read_cohort, codes):
    """The file has 0 = outcome and 1 = censored. It is read as 1 = outcome and 0 = censored."""
    path = write_labelled_file("event", {0: "Dead", 1: "Alive", 2: "Non-CVD death"}, [0, 1, 2])
    events = dict(zip(["censored", "outcome", "other_death"], codes, strict=True))
    assert_array_equal(read_cohort(path, events=events).event, repeat_to_cohort_size([1, 0, 2]))


@pytest.mark.parametrize(
    "labels",
    [{0: "On treatment", 1: "Discontinued"}, {0: "Yes", 1: "No"}, {0: "Dead", 1: "Alive"}],
)
def test_explicit_event_codes_override_the_labels(
    write_labelled_file, read_cohort, expected_cohort, labels, caplog
):
    """The labels do not suggest that 1 is the outcome, but the user declares that it is."""
    result = read_cohort(write_labelled_file("event", labels), events={"censored": 0, "outcome": 1})
    assert_array_equal(result.event, expected_cohort.event)
    assert f"outcome (1 = {labels[1]!r})" in caplog.text


def test_event_codes_that_match_both_numbers_and_labels_are_rejected(
    write_labelled_file, read_cohort
):
    """Code 1 is labelled "0" and code 2 is labelled "1", so a declared 1 could mean either."""
    path = write_labelled_file("event", {1: "0", 2: "1"}, [1, 2])
    with pytest.raises(InputError, match=r"column event .*contradict"):
        read_cohort(path, events={"censored": 0, "outcome": 1, "other_death": 2})


@pytest.mark.parametrize("labels", [{}, {0: "No", 1: "Yes"}])
@pytest.mark.parametrize(
    ("name", "description"),
    [
        ("event", "Alive at last contact"),
        ("event", "Event-free at 5 years"),
        ("event", "Patient survived"),
        ("event", "Censored at last contact"),
        ("event", "Censor (1=censored)"),
        ("is_alive", None),
        ("CNSR", None),
    ],
)
def test_a_column_that_describes_survival_needs_explicit_codes(
    read_cohort, expected_cohort, tmp_path, name, description, labels
):
    """The column's name or description suggests that 1 means no event, reversing the default.

    The file is rejected until the user declares the coding.
    """
    pyreadstat.write_dta(
        expected_cohort.assign(event=1 - expected_cohort.event).rename(columns={"event": name}),
        path := tmp_path / "cohort.dta",
        column_labels={name: description},
        variable_value_labels={name: labels} if labels else None,
    )
    with pytest.raises(InputError, match=r"labels of column event.*data\.events"):
        read_cohort(path, columns={"event": name})
    result = read_cohort(path, columns={"event": name}, events={"censored": 1, "outcome": 0})
    assert_array_equal(result.event, expected_cohort.event)


@pytest.mark.parametrize(
    ("description", "labels"),
    [
        ("Stroke during follow-up", {0: "No", 1: "Yes"}),
        ("Progression-free survival event", {0: "No", 1: "Yes"}),
        ("Alive at last contact", {0: "Alive", 1: "Dead"}),
        ("Overall survival status", {}),
        ("Stroke (censored at 5 years)", {}),
        ("Censoring indicator (0=censored, 1=event)", {}),
    ],
)
def test_a_column_that_describes_the_event_is_accepted(
    read_cohort, expected_cohort, tmp_path, description, labels
):
    """The description or value labels agree with the default coding, in which 1 is the event."""
    pyreadstat.write_dta(
        expected_cohort,
        path := tmp_path / "cohort.dta",
        column_labels={"event": description},
        variable_value_labels={"event": labels} if labels else None,
    )
    assert_array_equal(read_cohort(path).event, expected_cohort.event)


@pytest.mark.parametrize(
    ("labels", "codes", "expected"),
    [
        ({0: "Yes", 1: "No"}, [0, 1], [1, 0]),
        ({1: "Yes", 2: "No", 9: "Don't know"}, [1, 2, 9], [1, 0, np.nan]),
        ({0: "Not recorded", 1: "Yes", 2: "No"}, [0, 1, 2], [np.nan, 1, 0]),
        ({0: "Non-diabetic", 1: "Diabetic"}, [0, 1], [0, 1]),
        ({0: "Control", 1: "Type 2", 9: "Refused"}, [0, 1, 9], [0, 1, np.nan]),
        ({1: "Yes"}, [0, 1], [0, 1]),
        ({0: "Not recorded", 1: "Recorded"}, [0, 1], [0, 1]),
        ({0: "Other", 1: "Has diabetes", 9: "Unknown"}, [0, 1, 9], [0, 1, np.nan]),
    ],
)
def test_binary_variable_is_decoded_by_value_labels(
    write_labelled_file, read_cohort, labels, codes, expected
):
    """Each code is read as 1 (yes), 0 (no) or missing, according to the meaning of its label."""
    result = read_cohort(write_labelled_file("diabetes", labels, codes))
    assert_array_equal(result.diabetes, repeat_to_cohort_size(expected))


@pytest.mark.parametrize(
    ("zero_label", "one_label"),
    [
        ("Diabetic", "Not diabetic"),
        ("Diabetic", "Non-diabetic"),
        ("Diabetes", "Healthy"),
        ("Yes", "Never had it"),
        ("Ja", "Nein"),
        ("Diabetic", "Healthy"),
        ("Hyperglycaemic", "Normoglycaemic"),
        ("Not healthy", "Healthy"),
        ("Type 2", "Pre-diabetes"),
        ("Krank", "Gesund"),
        ("Diabetic", None),
        ("Yes", None),
        (None, "No"),
    ],
)
def test_binary_variable_with_possibly_reversed_labels_is_rejected(
    write_labelled_file, read_cohort, zero_label, one_label
):
    """A binary predictor needs 1 to mean yes, which these labels contradict or leave unclear."""
    labels = {code: label for code, label in enumerate([zero_label, one_label]) if label}
    with pytest.raises(
        InputError, match=r"labels of column diabetes .*(contradict|do not confirm)"
    ):
        read_cohort(write_labelled_file("diabetes", labels))


def test_negated_label_is_accepted_for_negated_column_name(write_labelled_file, read_cohort):
    """For `never_smoked`, 1 = "Never smoked" means yes, and 1 = "Smoker" is reversed."""
    path = write_labelled_file("never_smoked", {0: "Smoker", 1: "Never smoked"}, [0, 1])
    result = read_cohort(path, {"never_smoked": {"type": "flag"}})
    assert_array_equal(result.never_smoked, repeat_to_cohort_size([0, 1]))
    path = write_labelled_file("never_smoked", {0: "Never smoked", 1: "Smoker"}, [0, 1])
    with pytest.raises(InputError, match=r"column never_smoked .*1 is yes"):
        read_cohort(path, {"never_smoked": {"type": "flag"}})


@pytest.mark.parametrize(
    ("name", "zero_label", "one_label"),
    [
        ("hypertension", "Normotensive", "Hypertensive"),
        ("htn", "No hypertension", "Hypertension"),
        ("male", "Female", "Male"),
        ("smoking", "Never", "Current"),
        ("arm", "Placebo", "Active"),
        ("rx", "Untreated", "Treated"),
    ],
)
def test_binary_labels_are_accepted_and_their_reversal_is_rejected(
    write_labelled_file, read_cohort, name, zero_label, one_label
):
    declaration = {name: {"type": "flag"}}
    path = write_labelled_file(name, {0: zero_label, 1: one_label}, [0, 1])
    assert_array_equal(read_cohort(path, declaration)[name], repeat_to_cohort_size([0, 1]))
    with pytest.raises(InputError, match=f"column {name} .*1 is yes"):
        read_cohort(write_labelled_file(name, {0: one_label, 1: zero_label}, [0, 1]), declaration)


def test_predictor_label_confirms_binary_coding(write_labelled_file, read_cohort):
    """In a column named `consent`, it is unclear whether 1 = "Refused" means yes.

    Giving the predictor the display label "Refused" confirms that it does.
    """
    path = write_labelled_file("consent", {0: "Accepted", 1: "Refused", 9: "Unknown"}, [0, 1, 9])
    with pytest.raises(InputError, match=r"column consent .*`label`"):
        read_cohort(path, {"consent": {"type": "flag"}})
    result = read_cohort(path, {"consent": {"type": "flag", "label": "Refused"}})
    assert_array_equal(result.consent, repeat_to_cohort_size([0, 1, np.nan]))


@pytest.mark.parametrize(
    ("code", "label", "data"),
    [
        (0, "Not measured", {}),
        (0, "BP not done", {}),
        (-1, "Refused to answer", {}),
        (888, "888. Unknown", {}),
        (0, "Cuff too small", {"missing": [0]}),
        (0, "Cuff too small", {"missing": ["cuff too small"]}),
    ],
)
def test_a_code_labelled_missing_is_missing(
    write_labelled_file, read_cohort, expected_cohort, code, label, data
):
    """A code is missing if its label says so, or if the settings in `data` list it as missing."""
    is_missing = expected_cohort.index < 12
    path = write_labelled_file("sbp", {code: label}, expected_cohort.sbp.mask(is_missing, code))
    assert_array_equal(read_cohort(path, **data).sbp, expected_cohort.sbp.mask(is_missing))
    declarations, _ = infer_column(path, "sbp")
    assert declarations == [{"name": "sbp", "type": "number"}]


@pytest.mark.parametrize("row_count", [1, 12])
def test_outlying_labelled_code_must_be_declared(
    write_labelled_file, read_cohort, expected_cohort, row_count
):
    """An sbp of 0 labelled "Cuff too small" is rejected unless it is listed in `valid_codes`."""
    values = expected_cohort.sbp.mask(expected_cohort.index < row_count, 0)
    path = write_labelled_file("sbp", {0: "Cuff too small"}, values)
    with pytest.raises(InputError, match=r"column sbp .*valid_codes") as error:
        read_cohort(path)
    # The label of a code in under 10 rows is redacted, since it could identify a patient.
    assert ("Cuff" in str(error.value)) == (row_count >= 10)
    assert_array_equal(
        read_cohort(path, {"sbp": {"type": "number", "valid_codes": [0]}}).sbp, values
    )


@pytest.mark.parametrize("declaration", [{}, {"range": [0, 200]}])
@pytest.mark.parametrize(
    ("labels", "values"),
    [
        ({0: "Blood test not done"}, [0, 1, 2, 3, 40]),
        ({0: "Insufficient sample"}, [0, 0.4, 2.5, 3, 40]),
        ({0: "0 Insufficient sample"}, [0, 1, 2, 3, 40]),
        ({0: "No blood drawn"}, [0, 1, 2, 3, 40]),
        ({99: "Haemolysed"}, [99, 98, 100, 101, 140]),
        ({0: "Haemolysed", 10: "10 or more"}, [0, 1, 2, 3, 10]),
        ({0: "Not applicable", 1: "Low", 2: "High"}, [0, 1, 2]),
        ({1: "Low", 2: "High", 9: "Haemolysed"}, [9, 1, 2]),
    ],
)
def test_labelled_code_within_data_range_must_be_declared(
    write_labelled_file, read_cohort, labels, values, declaration
):
    """A label such as "Haemolysed" marks a code that looks like a measurement but may not be.

    The file is rejected until the user declares the code as missing or valid.
    """
    path = write_labelled_file("sbp", labels, values)  # values[0] is the code that means missing
    predictors = {"sbp": {"type": "number"} | declaration}
    with pytest.raises(InputError, match=r"column sbp .*data\.missing.*valid_codes"):
        read_cohort(path, predictors)
    result = read_cohort(path, predictors, missing={"sbp": [values[0]]})
    assert_array_equal(result.sbp, repeat_to_cohort_size([np.nan, *values[1:]]))


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        ({0: "No pain", 10: "Worst pain"}, range(11)),
        ({0: "None"}, [0, 20, 21, 22]),
        ({0: "No response", 1: "Partial", 2: "Complete"}, range(3)),
        ({0: "Non-smoker"}, [0, 5, 20]),
        ({0: "No SBP"}, range(5)),
        ({90: "90 or older"}, [60, 61, 62, 90]),
        ({1: "Mild", 2: "Moderate", 3: "Severe"}, [1, 2, 3]),
    ],
)
def test_labelled_quantities_are_read_as_numbers(
    write_labelled_file, read_cohort, labels, values, caplog
):
    """These labels describe points on a numeric scale, so the codes are kept as values."""
    assert_array_equal(
        read_cohort(write_labelled_file("sbp", labels, values)).sbp, repeat_to_cohort_size(values)
    )
    assert "read as numbers" in caplog.text


def test_encoded_numbers_and_ids_are_read_by_their_labels(write_labelled_file, read_cohort):
    """Stata's `encode` stores text as codes 1, 2, ..., with the real values in the labels.

    Labels that mix numbers with text, such as ">200", are rejected.
    """
    path = write_labelled_file("sbp", {1: "120", 2: "135.5", 3: "NA"}, [1, 2, 3])
    assert_array_equal(read_cohort(path).sbp, repeat_to_cohort_size([120, 135.5, np.nan]))
    with pytest.raises(InputError, match=r"column sbp .*numbers.*text"):
        read_cohort(write_labelled_file("sbp", {1: "120", 2: ">200"}, [1, 2]))
    ids = {index: f"P{index:02}" for index in range(1, COHORT_SIZE + 1)}
    assert list(read_cohort(write_labelled_file("patid", ids)).patid) == list(ids.values())


@pytest.mark.parametrize(
    ("labels", "levels"),
    [
        ({1: "never", 2: "ex", 3: "current"}, ["never", "ex", "current", "4"]),
        ({2: "ex", 3: "current"}, ["ex", "current", "1", "4"]),
        ({0: "unused", 1: "a", 2: "b", 3: "c", 4: "Unknown"}, ["a", "b", "c", "Unknown"]),
        ({1: "a", 2: "b", 3: "other", 4: "Other"}, ["a", "b", "other"]),
    ],
)
def test_a_partly_labelled_column_is_a_category(write_labelled_file, read_cohort, labels, levels):
    """The data have codes 1 to 4. Each level is the code's label or, if it has none, the code.

    Unused labels are dropped, and labels that differ only in capitalisation are merged.
    """
    path = write_labelled_file("smoking", labels, [1, 2, 3, 4])
    declarations, _ = infer_column(path, "smoking")
    assert declarations == [{"name": "smoking", "type": "category", "levels": levels}]
    result = read_cohort(path, {"smoking": {"type": "category", "levels": levels}})
    names = [labels.get(code, str(code)).lower() for code in (1, 2, 3, 4)]
    assert list(result.smoking.str.lower()) == list(repeat_to_cohort_size(names))


def test_partly_labelled_binary_column_is_inferred_as_flag(write_labelled_file):
    declarations, _ = infer_column(write_labelled_file("diabetes", {1: "Yes"}), "diabetes")
    assert declarations == [{"name": "diabetes", "type": "flag"}]


def test_a_column_with_few_labels_needs_a_declared_type(write_labelled_file):
    """With one of four codes labelled, the column could be continuous or categorical."""
    path = write_labelled_file("x", labels={1: "White"}, values=[1, 2, 3, 4])
    _, (rejection_message,) = infer_column(path, "x")
    assert "1 of its 4 codes" in rejection_message


def test_secondary_outcome_labels_are_validated(read_cohort, expected_cohort, tmp_path):
    """The second outcome's labels are reversed (0 = Stroke), so the file is rejected."""
    frame = pd.concat(
        [expected_cohort, expected_cohort[["time", "event"]].add_suffix("_Stroke")], axis=1
    )
    labels = {"event_Stroke": {0: "Stroke", 1: "No stroke"}}
    pyreadstat.write_dta(frame, path := tmp_path / "cohort.dta", variable_value_labels=labels)
    with pytest.raises(InputError, match="labels of column event_stroke"):
        read_cohort(path)
