"""Convert measurement values from a source's unit ids to a variable's unit."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from chariot.extract.database import build_in_clause, to_sql_literal
from chariot.study.variables import MeasurementSpec, RecordCriterion

# CPRD's NumUnit.txt has a separate id for every spelling of a unit.
AURUM_UNIT_IDS = {
    "kg": "156 827 1778 2400 2501 2514 3283 3906 4017 10179 10185 12123 14556 16372 17469 20514 "
    "24159 24172",
    "g": "679 971 1193 1326 1717 2309 2964 4101 10935 12917 13397 15251 16190 21024 23089 23848",
    "stone": "1691 2318 2997 3381 6265 13454 20530 21960",
    "lb": "419 1241 2067 6455 8821 15787",
    "oz": "1916 2664 2830 3386 13723",
    "m": "173 177 432 777 3138 3202 3992 9364 13450",
    "cm": "122 408 810 1057 1247 1833 1863 6646 7969 10546 12164 12171 12172 15128 15677 15680 "
    "15685 17917 18968 21231 22135 24832",
    "mm": "209 9383 11260 20687",
    "inch": "940 2548 2598 3184 13708 15556 29149",
    "foot": "3424 7143 11710 20170",
    "mmol/mol": "220 892 1675 2688 13141 13321 16836",
    "%": "1 2 246 355 849 1043 1192 1282 1655 1748 4867 6221 6277 22820 24117",
    "mmHg": "210 212 216 10189 10191 11277 12155 17211",
    "kPa": "863",
    "kg/m2": "157 907 1754 18515 20642 22101 27306 28583",
    "mmol/L": "218 1726 2395 3142 3180 4103 7843 9945 17733 18954 18955",
    "umol/L": "197 285 1293 1895 2558 4114 9082 10056 11009 11289 12202 14650 21554 21701 22106 "
    "27805",
    "nmol/L": "235 1244 4447 7898 8028",
    "g/dL": "138 656 1167 4772",
    "g/L": "139 1288 6492 16476 19219",
    "mg/dL": "180 182 1575 7170 15726 28590",
    "mg/L": "183 1713 10226 20643",
    "ug/L": "233 283 1141 5734 10050 13543 14524 22105 28888",
}
# The CHARIOT protocol uses the values of these codelists unconverted, whatever their numunitid.
UNCONVERTED_IN_AURUM = (
    "edh_sbp",
    "muzambi_cholesterol",
    "muzambi_hdl",
    "muzambi_ldl",
    "creatinine",
)

# OMOP unit concept ids, for exports whose vocabulary lacks them.
UNIT_CONCEPTS = {
    **{"kg": "9529", "g": "8504", "stone": "9410", "lb": "8739", "oz": "9373"},
    **{"m": "9546", "cm": "8582", "mm": "8588"},
    **{"inch": "8533 9326 9327 9330", "foot": "9305 9306 9307"},
    **{"mmHg": "8876", "kPa": "44777602", "kg/m2": "9531"},
    **{"mmol/mol": "9579 44777620", "%": "8554 8632 8737 9225 44777555"},
    **{"mol/L": "9586", "mmol/L": "8753 9673", "umol/L": "8749 8843", "nmol/L": "8736"},
    **{"g/dL": "8713 8950", "g/L": "8636 8861", "mg/dL": "8840 8954 9028", "mg/L": "8751 8859"},
    **{"ug/dL": "8837", "ug/L": "8748 8842"},
}
# Patterns of the UCUM codes that differ from the unit names used here.
UCUM_SYNONYMS = {
    **{"stone": r"\[stone_av\]", "lb": r"\[lb_(av|us)\]", "oz": r"\[oz_av\]"},
    **{"inch": r"in|\[in_(i|us|br)\]", "foot": r"\[ft_(i|us|br)\]"},
    **{"mmHg": r"mm\[Hg\]", "kg/m2": r"kg\.m-2", "mmol/L": "umol/mL", "umol/L": "nmol/mL"},
    **{"g/L": "mg/mL", "mg/L": "ug/mL", "ug/L": "ng/mL"},
}
FACTOR_TOLERANCE = 0.01  # relative, for matching a user's factor (such as 6.35) to a known unit


@dataclass(frozen=True)
class UnitConversion:
    """A linear conversion, (value - offset) * factor, that depends on the recorded unit id."""

    factors: dict[int, float | None]  # by unit id; None drops the value
    default_factor: float | None  # for any other unit
    missing_unit_factor: float | None  # for a value with no unit
    offsets: dict[int, float] = field(default_factory=dict)  # subtracted before multiplying
    has_custom_default: bool = False  # whether the user set `other_units`

    @property
    def sql(self) -> str:
        """The SQL expression for the converted value, from the columns `value` and `unit`.

        A unit id of NULL or 0 means no unit. A factor of None gives NULL, which drops the value.
        """
        # Units with the default factor are left to the ELSE branch. Id 0 cannot be left to it,
        # because the branch for a missing unit would match first.
        cases = " ".join(
            f"WHEN unit = {unit_id} THEN (value - {to_sql_literal(self.offsets.get(unit_id, 0))}) "
            f"* {to_sql_literal(factor)}"
            for unit_id, factor in self.factors.items()
            if factor != self.default_factor or not unit_id
        )
        missing_factor = to_sql_literal(self.missing_unit_factor)
        return f"""CASE {cases} WHEN coalesce(unit, 0) = 0 THEN value * {missing_factor}
            ELSE value * {to_sql_literal(self.default_factor)} END"""

    @property
    def is_assumed_sql(self) -> str:
        """SQL for whether a value's unit has to be assumed in order to convert it.

        This applies to:

        - a unit id with no known conversion factor;
        - a missing unit, if the possible units differ by an offset (HbA1c in % or mmol/mol).

        It is always false if the user set a factor for unknown units (`has_custom_default`).
        """
        if self.has_custom_default:
            return "false"
        has_offsets = bool(self.offsets)
        is_known_unit = build_in_clause("unit", self.factors)
        return f"if(unit IS NULL, {has_offsets}, NOT {is_known_unit})"


@dataclass(frozen=True)
class PhysicalQuantity:
    """The units of a quantity such as mass or length, with their sizes in a common base unit."""

    unit_scales: dict[str, float]
    default_unit: str | None = None  # assumed in Aurum if the recorded unit is unknown
    # Aurum ids of compound units, such as feet and inches, where 5.1 and 5.10 are
    # indistinguishable.
    ambiguous_unit_ids: tuple[int, ...] = ()
    offsets: dict[str, float] = field(default_factory=dict)
    has_one_unit: bool = False  # in practice, so a missing unit is unambiguous
    inconvertible_units: Collection[str] = ()  # units that need a molar mass, if none is given

    def compute_factors(
        self, unit_names: Mapping[int, str], target_scale: float
    ) -> dict[int, float | None]:
        """Return, by unit id, the factor that converts a value to the required unit.

        `target_scale` is the size of the required unit in the quantity's base unit, and
        `unit_names` gives each id's name. Inconvertible units map to None, which drops the value.
        """
        scales = _key_by_unit_id(unit_names, self.unit_scales)
        dropped_units = dict.fromkeys(
            unit_id for unit_id, name in unit_names.items() if name in self.inconvertible_units
        )
        return {
            **dropped_units,
            **{unit_id: scale / target_scale for unit_id, scale in scales.items()},
        }


def _key_by_unit_id(
    unit_names: Mapping[int, str], values_by_name: dict[str, float]
) -> dict[int, float]:
    """Convert a mapping keyed by unit name to one keyed by unit id."""
    return {
        unit_id: values_by_name[name]
        for unit_id, name in unit_names.items()
        if name in values_by_name
    }


def _build_unit_name_lookup(ids_by_name: dict[str, str]) -> dict[int, str]:
    """Invert a mapping from unit name to space-separated unit ids."""
    return {
        int(unit_id): name for name, id_list in ids_by_name.items() for unit_id in id_list.split()
    }


AURUM_UNIT_NAMES = _build_unit_name_lookup(AURUM_UNIT_IDS)
UNIT_CONCEPT_NAMES = _build_unit_name_lookup(UNIT_CONCEPTS)


def normalize_ucum_unit(code: str) -> str:
    """Return this module's name for a UCUM (Unified Code for Units of Measure) unit code.

    Annotations, as in mg/dL{calc}, are removed. If nothing remains, the unit is "1": dimensionless.
    """
    unannotated = re.sub(r"\{.*?\}", "", code)
    # Write a final /l, /dl or /ml as /L, /dL or /mL.
    normalized = re.sub(r"(?<=/)([dm]?)l$", r"\1L", unannotated) or "1"
    return next(
        (name for name, pattern in UCUM_SYNONYMS.items() if re.fullmatch(pattern, normalized)),
        normalized,
    )


def group_by_quantity(unit_names: Collection[str]) -> list[list[str]]:
    """Group `unit_names` by the physical quantity, such as mass or length, that they measure."""
    return [
        sorted(quantity.unit_scales.keys() & unit_names)
        # Any molar mass will do: it only puts mass and molar concentrations in one group.
        for quantity in _list_quantities(molar_mass=1)
    ]


def _list_quantities(molar_mass: float | None) -> tuple[PhysicalQuantity, ...]:
    """Return the quantities mass, length, pressure, BMI, concentration and HbA1c, in that order.

    Each maps its units to their sizes in a base unit. `molar_mass` (g/mol) converts mass
    concentrations to molar ones.

    - `default_unit` is assumed for CPRD Aurum values whose unit is unknown.
    - `ambiguous_unit_ids` are CPRD's ids for compound units, such as feet and inches.
    - `has_one_unit` means that only the base unit is used in practice.
    """
    mass_scales = {  # in mg/L
        "g/dL": 10_000,
        "g/L": 1000,
        "mg/dL": 10,
        "mg/L": 1,
        "ug/dL": 0.01,
        "ug/L": 0.001,
    }
    molar_scales = (
        {unit: scale / molar_mass for unit, scale in mass_scales.items()} if molar_mass else {}
    )
    return (
        PhysicalQuantity(
            {"kg": 1, "g": 0.001, "stone": 6.35029, "lb": 0.45359237, "oz": 0.028349523125},
            default_unit="kg",
            ambiguous_unit_ids=(7056, 22724),
        ),
        PhysicalQuantity(
            {"m": 1, "cm": 0.01, "mm": 0.001, "inch": 0.0254, "foot": 0.3048},
            default_unit="cm",
            ambiguous_unit_ids=(21264, 24617),
        ),
        PhysicalQuantity({"mmHg": 1, "kPa": 7.50062}, has_one_unit=True),
        PhysicalQuantity({"kg/m2": 1}, has_one_unit=True),
        PhysicalQuantity(
            {"mol/L": 1000, "mmol/L": 1, "umol/L": 0.001, "nmol/L": 1e-6, **molar_scales},
            inconvertible_units=() if molar_scales else mass_scales.keys(),
        ),
        # HbA1c: mmol/mol = (% - 2.15) * 10.929
        PhysicalQuantity({"mmol/mol": 1, "%": 10.929}, offsets={"%": 2.15}),
    )


def build_aurum_conversion(measurement: MeasurementSpec) -> UnitConversion:
    """Return the conversion of CPRD Aurum values to the unit that `measurement` requires.

    Aurum units are often missing or wrong. A value with an unknown unit is therefore:

    1. multiplied by the user's factor `other_units`, if that is set;
    2. otherwise assumed to be in kg or cm, if it is a mass or length;
    3. otherwise left unconverted.
    """
    # `target_scale` is the size of the required unit in the quantity's base unit.
    quantity, target_scale = _infer_quantity(measurement)
    default_factor = measurement.other_units or (
        quantity.unit_scales[quantity.default_unit] / target_scale if quantity.default_unit else 1.0
    )
    unit_names = AURUM_UNIT_NAMES
    # The study protocol leaves some measurements, such as blood pressure, unconverted. For those,
    # recognise only the required unit, so that every other unit gets `default_factor`. The
    # exception is a `RecordCriterion`, which compares converted values with a threshold.
    if measurement.codelist in UNCONVERTED_IN_AURUM and not isinstance(
        measurement, RecordCriterion
    ):
        unit_names = {
            unit_id: name for unit_id, name in unit_names.items() if name == measurement.unit
        }
    factors = {
        **quantity.compute_factors(unit_names, target_scale),
        # Values in compound units, such as feet and inches, get the factor None and are dropped.
        **dict.fromkeys(quantity.ambiguous_unit_ids),
    }
    return _build_conversion(
        measurement,
        factors,
        _key_by_unit_id(unit_names, quantity.offsets),
        default_factor=default_factor,
        missing_unit_factor=default_factor,
    )


def build_omop_conversion(
    measurement: MeasurementSpec, unit_names: Mapping[int, str]
) -> UnitConversion:
    """Return the conversion of OMOP values to the unit that `measurement` requires.

    OMOP data may come from any country, so a weight with no unit is not assumed to be in kg. Such a
    value gets the factor None, which drops it.
    """
    quantity, target_scale = _infer_quantity(measurement)
    # `default_factor` applies to unrecognised units. The user can set it as `other_units`.
    default_factor = measurement.other_units or (None if measurement.has_unit_conversion else 1.0)
    # Only weight and height have a default unit (kg and cm). If no output `unit` is set, then
    # `other_units` converts from that default unit. OMOP has no default, so ignore `other_units`.
    if quantity.default_unit and not measurement.unit:
        default_factor = None
    # A missing unit is unambiguous if only one unit is used in practice, as for blood pressure.
    missing_unit_factor = default_factor or (1.0 if quantity.has_one_unit else None)
    offsets = _key_by_unit_id(unit_names, quantity.offsets)
    return _build_conversion(
        measurement,
        quantity.compute_factors(unit_names, target_scale),
        offsets,
        default_factor,
        missing_unit_factor,
    )


def _build_conversion(
    measurement: MeasurementSpec,
    factors: dict[int, float | None],
    offsets: dict[int, float],
    default_factor: float | None,
    missing_unit_factor: float | None,
) -> UnitConversion:
    """Combine built-in `factors` and `offsets`, by unit id, with the user's factors.

    A unit id in `measurement.units` takes the user's factor and has no offset. `default_factor`
    applies to a unit id that has neither a built-in factor nor a user's factor. It is the user's
    own choice if `measurement.other_units`, the setting for that factor, is given.
    """
    offsets = {
        unit_id: offset for unit_id, offset in offsets.items() if unit_id not in measurement.units
    }
    return UnitConversion(
        {**factors, **measurement.units},
        default_factor,
        missing_unit_factor,
        offsets,
        has_custom_default=bool(measurement.other_units),
    )


def _infer_quantity(measurement: MeasurementSpec) -> tuple[PhysicalQuantity, float]:
    """Return the physical quantity measured, and the size of the output unit in base units.

    The output unit is `measurement.unit`. If that is unset, try each quantity that has a default
    unit (mass and length). Choose the one whose built-in conversion factors agree with one of the
    user's factors, `measurement.units`. For example, a factor of 6.35 for stone implies mass in kg.

    If no quantity matches, return a quantity with no units.
    """
    for quantity in _list_quantities(measurement.molar_mass):
        if measurement.unit in quantity.unit_scales:
            return quantity, quantity.unit_scales[measurement.unit]
        if quantity.default_unit and not measurement.unit:
            # `other_units` is the user's factor from the default unit to the output unit.
            default_factor = measurement.other_units or 1
            target_scale = quantity.unit_scales[quantity.default_unit] / default_factor
            builtin_factors = quantity.compute_factors(AURUM_UNIT_NAMES, target_scale)
            if any(
                math.isclose(factor, builtin_factors.get(unit_id) or 0, rel_tol=FACTOR_TOLERANCE)
                for unit_id, factor in measurement.units.items()
            ):
                return quantity, target_scale
    return PhysicalQuantity({}), 1
