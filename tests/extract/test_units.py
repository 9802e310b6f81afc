"""Tests of converting CPRD Aurum measurements, whose units are numeric ids (numunitid)."""

import re

import pytest
from extract.aurum_builder import (
    UNLISTED_CODE,
    AurumPerson,
    build_aurum_study,
    extract_aurum_people,
)

from chariot.errors import InputError
from chariot.extract.check import validate_records
from chariot.extract.units import build_aurum_conversion
from chariot.study.variables import MeasurementSpec

# A weight of 69.853 kg and a height of 1.778 m (BMI 22.0964), expressed in each numunitid.
WEIGHTS = {156: 69.853, None: 69.853, 1: 69.853, 679: 69853, 1916: 2464}
WEIGHTS |= dict.fromkeys([419, 1241, 2067, 6455], 154)
WEIGHTS |= dict.fromkeys([1691, 2318, 2997, 3381, 6265, 13454], 11)
HEIGHTS = {122: 177.8, None: 177.8, 1: 177.8, 209: 1778, 3424: 5.8333}
HEIGHTS |= dict.fromkeys([940, 2548, 2598, 13708], 70)
HEIGHTS |= dict.fromkeys([173, 177, 432, 777, 3202, 13450], 1.778)

BMI_BY_FACTORS = {
    "name": "bmi",
    "kind": "ratio",
    "codelist": "edh_bmi",
    "numerator": {"codelist": "weight", "units": dict.fromkeys([1691, 2318, 2997, 6265], 6.35029)},
    "denominator": {"codelist": "height", "units": {173: 1, 432: 1, 3202: 1}, "other_units": 0.01},
    "power": 2,
    "valid_range": [18, 47],
}


@pytest.mark.parametrize(
    "extra_variables", [[], [BMI_BY_FACTORS]], ids=["explicit unit", "unit inferred from factors"]
)
def test_bmi_is_invariant_to_recorded_units(tmp_path, extra_variables):
    """One weight and height, recorded in many units 5 days before entry, always give one BMI.

    `WEIGHTS` and `HEIGHTS` map a unit id to the value in that unit. The built-in BMI names its
    units. `BMI_BY_FACTORS` replaces it with a definition that gives only conversion factors.
    """
    height_in_cm = (122, 177.8)  # (unit id, value)
    weight_in_kg = (156, 69.853)
    pairs = [(weight, height_in_cm) for weight in WEIGHTS.items()]
    pairs += [(weight_in_kg, height) for height in HEIGHTS.items()]
    people = {
        index: AurumPerson(
            [("weight", -5, weight, weight_unit), ("height", -5, height, height_unit)]
        )
        for index, ((weight_unit, weight), (height_unit, height)) in enumerate(pairs)
    }
    bmi = (
        extract_aurum_people(tmp_path, people, more_variables=extra_variables)
        .tables["patients"]
        .bmi
    )
    assert list(bmi) == pytest.approx([22.0964] * len(pairs), abs=0.0005)


def test_feet_and_inches_value_does_not_mask_older_height(tmp_path):
    """The latest height, 5.1 in "feet and inches" (unit 21264), is ambiguous and so is ignored.

    BMI uses the older 180 cm: 81 / 1.8**2 = 25. Records are (codelist, day, value[, unit]).
    """
    people = {
        "a": AurumPerson([("weight", -5, 81), ("height", -90, 180), ("height", -5, 5.1, 21264)])
    }
    assert extract_aurum_people(tmp_path, people).get_patient("a")["bmi"] == pytest.approx(25)


@pytest.mark.parametrize(
    ("fields", "unit_id", "factor"),
    [
        pytest.param({}, 419, 1, id="no conversion declared"),
        pytest.param({"unit": "cm"}, 940, 2.54, id="inches to cm"),
        pytest.param({"unit": "m"}, None, 0.01, id="missing unit defaults to cm"),
        pytest.param({"unit": "m", "other_units": 1}, None, 1, id="other_units for missing unit"),
        pytest.param({"unit": "m", "other_units": 1}, 122, 0.01, id="other_units skips known unit"),
        pytest.param({"unit": "kg", "units": {419: 1}}, 419, 1, id="custom factor overrides"),
        pytest.param({"units": {1691: 6.35}}, 1691, 6.35, id="rounded custom factor is kept"),
        pytest.param({"units": {1691: 6.35}}, 419, 0.45359237, id="kg inferred"),
        pytest.param({"units": {173: 100}}, 940, 2.54, id="cm inferred"),
        pytest.param({"units": {1691: 2}, "other_units": 3}, 419, 3, id="no unit inferred"),
        pytest.param({"units": {260: 0.02586}}, 419, 1, id="unrelated quantity"),
    ],
)
def test_unit_conversion_factor_follows_declaration(fields, unit_id, factor):
    """A value in `unit_id` is multiplied by `factor`, given the variable's settings `fields`.

    - `unit` is the output unit.
    - `units` maps unit ids to the user's own factors. If `unit` is unset, these may imply it: a
      factor of 6.35 for stone implies kg.
    - `other_units` is the factor for a missing or unrecognised unit id.

    Unit 419 is pounds, 1691 stone, 940 inches, 122 cm and 173 m. Unit 260 is not a mass or length.
    """
    conversion = build_aurum_conversion(MeasurementSpec(codelist="any", **fields))
    assert conversion.factors.get(unit_id, conversion.default_factor) == pytest.approx(factor)


@pytest.mark.parametrize(
    ("unit", "unit_pattern", "factor"),
    [
        ("kg", r"(weight ?(in)? )?\(?(kgs?|kil+o(g|gms|grams?|s)?)", 1),
        ("kg", r"(decimal )?(st|stones?)", 6.35029),
        ("kg", r"l+bs?|pounds?", 0.45359237),
        ("kg", r"ozs?|ounces?", 0.0283495231),
        ("kg", r"g|gr?ms?|gram+e?s?", 0.001),
        ("m", r"m|met(re|er)s?", 1),
        ("m", r"cms?|centimet(re|er)s?", 0.01),
        ("m", r"mms?|millimet(re|er)s?", 0.001),
        ("m", r"ins?|inch(e?s)?", 0.0254),
        ("m", r"ft|feet|foot", 0.3048),
    ],
)
def test_cprd_unit_spellings_have_expected_factor(reference_directory, unit, unit_pattern, factor):
    """Every unit whose name in CPRD's lookup matches `unit_pattern` converts by `factor`."""
    lookup = (reference_directory / "dictionary/NumUnit.csv").read_text(encoding="utf-8")
    # A line has a unit id, a separator and the name, possibly with stray punctuation around it.
    matches = re.finditer(rf"(?im)^(\d+)[,\t][(`]?({unit_pattern})[.)\]]?$", lookup)
    factors = build_aurum_conversion(MeasurementSpec(codelist="any", unit=unit)).factors
    # Unpacking fails unless some unit matches, and all the matches have the same factor.
    (actual,) = {factors.get(int(match[1])) for match in matches}
    assert actual == pytest.approx(factor)


@pytest.mark.parametrize(("unit_fields", "is_warned"), [({}, True), ({"unit": "kg"}, False)])
def test_check_warns_about_unconverted_weight(delivery, unit_fields, is_warned):
    """The raw data (`delivery`) mix weight units, so declaring no output unit gives a warning."""
    mass = {"name": "mass", "kind": "latest_value", "codelist": "weight", **unit_fields}
    notes = validate_records(build_aurum_study(delivery, more_variables=[mass])).notes
    assert any(re.search("variable mass .*weight.*conversion", note) for note in notes) == is_warned


def test_criterion_is_evaluated_in_declared_unit(tmp_path):
    """ "Heavy" means 100 to 300 kg: 154 lb is 70 kg, and 17 stone is 108 kg."""
    variable = {"name": "heavy", "kind": "flag", "codelist": "weight", "valid_range": [100, 300]}
    weights = {"a": (154, 419), "b": (17, 1691), "c": (108, 156)}  # pounds, stone and kilograms
    people = {
        patid: AurumPerson([("weight", -5, *measurement)]) for patid, measurement in weights.items()
    }
    cohort = extract_aurum_people(tmp_path, people, more_variables=[variable | {"unit": "kg"}])
    assert cohort.tables["patients"].heavy.tolist() == [0, 1, 1]


HIGH_HBA1C = {"codelist": "hba1c", "valid_range": [47.5, 200]}


def build_measured_people(codelist, *values):
    """Return one patient per (value, unit id), measured five days before cohort entry."""
    return {index: AurumPerson([(codelist, -5, *value)]) for index, value in enumerate(values)}


@pytest.mark.parametrize(
    "settings",
    [
        {"include": [HIGH_HBA1C | {"label": "High"}]},
        {"exclude": [{"label": "High", "codelist": "edh_t2dia", "alternatives": [HIGH_HBA1C]}]},
        {"more_variables": [HIGH_HBA1C | {"name": "high", "kind": "flag"}]},
        {"more_variables": [{"name": "last", "kind": "latest_value", "codelist": "hba1c"}]},
    ],
    ids=["inclusion criterion", "exclusion alternative", "flag variable", "latest value"],
)
def test_mixed_units_raise_input_error(tmp_path, settings):
    """HbA1c is recorded in mmol/mol (unit 220) and % (unit 1), and `settings` declare no unit."""
    with pytest.raises(InputError, match=r"mixes .*hba1c.*%, mmol/mol"):
        extract_aurum_people(
            tmp_path, build_measured_people("hba1c", (53, 220), (7, 1)), **settings
        )


def test_rare_second_unit_is_counted_but_unit_synonym_is_not(tmp_path):
    """Two of 122 values are not in mmol/mol: too few for an error, so they are only reported.

    One is in % (unit 1) and one has no unit. Units 220 and 892 both mean mmol/mol.
    """
    people = build_measured_people("hba1c", *[(53, 220), (53, 892)] * 60, (7, 1), (7, None))
    quality = extract_aurum_people(
        tmp_path, people, include=[HIGH_HBA1C | {"label": "High"}]
    ).quality_counts
    reason = "Value of hba1c not in its commonest unit: taken as it is"
    assert quality['criterion "High"', reason] == 2


def test_criterion_converts_concentrations_but_default_variables_do_not(tmp_path):
    """The flag `low` (HDL cholesterol under 1 mmol/L) converts units; the built-in `hdl` does not.

    Both use the codelist muzambi_hdl. The three patients each have one (value, unit id).
    Unit 182 is mg/dL (19 mg/dL is 0.49 mmol/L), 218 is mmol/L and 99999 is unrecognised.
    """
    people = build_measured_people("muzambi_hdl", (19, 182), (1.5, 218), (1.5, 99999))
    variable = {"name": "low", "kind": "flag", "codelist": "muzambi_hdl", "valid_range": [0, 1]}
    result = extract_aurum_people(
        tmp_path, people, more_variables=[variable | {"unit": "mmol/L", "molar_mass": 386.65}]
    )
    assert result.tables["patients"].low.tolist() == [1, 0, 0]
    assert result.tables["patients"].hdl.tolist() == [19, 1.5, 1.5]
    reason = "Value of muzambi_hdl in an unrecognised unit: taken to be in the usual one"
    # `low` fails to recognise only 99999. `hdl` recognises only mmol/L, so it counts mg/dL too.
    assert result.quality_counts["variable low", reason] == 1
    assert result.quality_counts["variable hdl", reason] == 2


def test_mass_concentration_is_dropped_without_molar_mass():
    """Converting mg/dL to mmol/L needs a molar mass. A factor of None drops the value."""
    conversion = build_aurum_conversion(MeasurementSpec(codelist="any", unit="mmol/L"))
    assert conversion.factors[182] is None  # 182 is mg/dL


def test_code_missing_from_dictionary_is_counted(tmp_path):
    """Of two records 5 days before entry, the data quality table counts the unknown code."""
    quality = extract_aurum_people(
        tmp_path, {"a": AurumPerson([(UNLISTED_CODE, -5), ("edh_af", -5)])}
    ).quality_counts
    reason = "Code is in neither the dictionary nor a codelist: matches nothing"
    assert quality["observation", reason] == 1
