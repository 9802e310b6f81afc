"""Coefficients of the published equations. Tuples are in stratum order, with women first."""

from dataclasses import replace

import numpy as np

from chariot.models.scores.equation import (
    Endpoint,
    LogisticLink,
    ProportionalHazardsLink,
    PublishedEquation,
    WeibullLink,
)
from chariot.models.scores.variables import (
    BMI,
    BP_TREATED,
    BY_SEX,
    COMMON_INPUTS,
    EGFR,
    HDL_MGDL,
    HDL_MMOL,
    RACE,
    REGION,
    STATIN,
    TC_MGDL,
    TC_MMOL,
)

_LOG_FACTORS = {
    "ln(age)": lambda people: np.log(people.age),
    "ln(sbp)": lambda people: np.log(people.sbp),
    "ln(bmi)": lambda people: np.log(people.bmi),
    "ln(tc_mgdl)": lambda people: np.log(people.tc_mgdl),
    "ln(hdl_mgdl)": lambda people: np.log(people.hdl_mgdl),
    "ln(tc_mgdl / hdl_mgdl)": lambda people: np.log(people.tc_mgdl / people.hdl_mgdl),
    "bp_untreated": lambda people: 1 - people.bp_treated,
}
_GENERAL_CVD = (
    "coronary death, myocardial infarction, coronary insufficiency, angina, stroke,"
    " transient ischaemic attack, peripheral artery disease or heart failure"
)
_ASCVD = "coronary death, non-fatal myocardial infarction or stroke"
_FATAL_AND_NON_FATAL_CVD = (
    "cardiovascular death, non-fatal myocardial infarction or non-fatal stroke"
)

FRAMINGHAM_LIPID = PublishedEquation(
    name="framingham2008_lipid",
    title="Framingham 2008, lipids",
    citation="D'Agostino et al., Circulation 2008;117:743-753",
    population="ages 30 to 74, without CVD",
    ages=(30, 74),
    inputs=(*COMMON_INPUTS, BP_TREATED, TC_MGDL, HDL_MGDL),
    by=BY_SEX,
    factors=_LOG_FACTORS,
    outcomes=(
        Endpoint(
            name="cvd",
            definition=_GENERAL_CVD,
            competing=False,
            coefficients={
                "ln(age)": (2.32888, 3.06117),
                "ln(tc_mgdl)": (1.20904, 1.12370),
                "ln(hdl_mgdl)": (-0.70833, -0.93263),
                "ln(sbp) * bp_untreated": (2.76157, 1.93303),
                "ln(sbp) * bp_treated": (2.82263, 1.99881),
                "smoker": (0.52873, 0.65451),
                "diabetes": (0.69154, 0.57367),
            },
            link=ProportionalHazardsLink(
                mean=(26.1931, 23.9802), survival={10: (0.95012, 0.88936)}
            ),
        ),
    ),
)

FRAMINGHAM_BMI = replace(
    FRAMINGHAM_LIPID,
    name="framingham2008_bmi",
    title="Framingham 2008, BMI",
    inputs=(*COMMON_INPUTS, BP_TREATED, BMI),
    outcomes=(
        Endpoint(
            name="cvd",
            definition=_GENERAL_CVD,
            competing=False,
            coefficients={
                "ln(age)": (2.72107, 3.11296),
                "ln(bmi)": (0.51125, 0.79277),
                "ln(sbp) * bp_untreated": (2.81291, 1.85508),
                "ln(sbp) * bp_treated": (2.88267, 1.92672),
                "smoker": (0.61868, 0.70953),
                "diabetes": (0.77763, 0.53160),
            },
            link=ProportionalHazardsLink(
                mean=(26.0145, 23.9388), survival={10: (0.94833, 0.88431)}
            ),
        ),
    ),
)

# Full-precision constants, as used by calculators; the guideline reports fewer digits.
POOLED_COHORT = PublishedEquation(
    name="pce2013",
    title="Pooled Cohort Equations",
    citation="Goff et al., Circulation 2014;129:S49-S73; Muntner et al., JAMA 2014;311:1406-1415",
    population="ages 40 to 79, without atherosclerotic CVD",
    ages=(40, 79),
    ranges={"tc_mgdl": (130, 320), "hdl_mgdl": (20, 100), "sbp": (90, 200)},
    inputs=(*COMMON_INPUTS, BP_TREATED, TC_MGDL, HDL_MGDL, RACE),
    by={"race": ("white", "black"), **BY_SEX},
    factors=_LOG_FACTORS,
    outcomes=(
        Endpoint(
            name="ascvd",
            definition=_ASCVD,
            competing=False,
            coefficients={
                "ln(age)": (-29.799, 12.344, 17.1141, 2.469),
                "ln(age) * ln(age)": (4.884, 0, 0, 0),
                "ln(tc_mgdl)": (13.540, 11.853, 0.9396, 0.302),
                "ln(age) * ln(tc_mgdl)": (-3.114, -2.664, 0, 0),
                "ln(hdl_mgdl)": (-13.578, -7.990, -18.9196, -0.307),
                "ln(age) * ln(hdl_mgdl)": (3.149, 1.769, 4.4748, 0),
                "ln(sbp) * bp_treated": (2.019, 1.797, 29.2907, 1.916),
                "ln(age) * ln(sbp) * bp_treated": (0, 0, -6.4321, 0),
                "ln(sbp) * bp_untreated": (1.957, 1.764, 27.8197, 1.809),
                "ln(age) * ln(sbp) * bp_untreated": (0, 0, -6.0873, 0),
                "smoker": (7.574, 7.837, 0.6908, 0.549),
                "ln(age) * smoker": (-1.665, -1.795, 0, 0),
                "diabetes": (0.661, 0.658, 0.8738, 0.645),
            },
            link=ProportionalHazardsLink(
                mean=(-29.1817, 61.1816, 86.6081, 19.5425),
                survival={
                    10: (0.96652, 0.91436, 0.95334, 0.89536),
                    5: (0.98898, 0.96254, 0.98194, 0.95726),
                },
            ),
        ),
    ),
)

SCORE2 = PublishedEquation(
    name="score2",
    title="SCORE2",
    citation="SCORE2 working group, Eur Heart J 2021;42:2439-2454",
    population="ages 40 to 69, without CVD or diabetes",
    ages=(40, 69),
    excludes=("diabetes",),
    inputs=(*COMMON_INPUTS, TC_MMOL, HDL_MMOL, REGION),
    by=BY_SEX,
    factors={
        "age": lambda people: (people.age - 60) / 5,
        "sbp": lambda people: (people.sbp - 120) / 20,
        "tc": lambda people: people.tc_mmol - 6,
        "hdl": lambda people: (people.hdl_mmol - 1.3) / 0.5,
    },
    outcomes=(
        Endpoint(
            name="cvd",
            definition=_FATAL_AND_NON_FATAL_CVD,
            competing=True,
            coefficients={
                "age": (0.4648, 0.3742),
                "smoker": (0.7744, 0.6012),
                "sbp": (0.3131, 0.2777),
                "diabetes": (0.8096, 0.6457),
                "tc": (0.1002, 0.1458),
                "hdl": (-0.2606, -0.2698),
                "age * smoker": (-0.1088, -0.0755),
                "age * sbp": (-0.0277, -0.0255),
                "age * diabetes": (-0.1272, -0.0983),
                "age * tc": (-0.0226, -0.0281),
                "age * hdl": (0.0613, 0.0426),
            },
            link=ProportionalHazardsLink(
                mean=(0, 0),
                survival={10: (0.9776, 0.9605)},
                regions={
                    "low": ((-0.7380, -0.5699), (0.7019, 0.7476)),
                    "moderate": ((-0.3143, -0.1565), (0.7701, 0.8009)),
                    "high": ((0.5710, 0.3207), (0.9369, 0.9360)),
                    "very_high": ((0.9412, 0.5836), (0.8329, 0.8294)),
                },
            ),
        ),
    ),
)

SCORE2_OP = PublishedEquation(
    name="score2_op",
    title="SCORE2-OP",
    citation="SCORE2-OP working group, Eur Heart J 2021;42:2455-2467",
    population="ages 70 to 89, without atherosclerotic CVD",
    ages=(70, 89),
    inputs=SCORE2.inputs,
    by=BY_SEX,
    factors={
        "age": lambda people: people.age - 73,
        "sbp": lambda people: people.sbp - 150,
        "tc": lambda people: people.tc_mmol - 6,
        "hdl": lambda people: people.hdl_mmol - 1.4,
    },
    outcomes=(
        Endpoint(
            name="cvd",
            definition=_FATAL_AND_NON_FATAL_CVD,
            competing=True,
            coefficients={
                "age": (0.0789, 0.0634),
                "smoker": (0.4921, 0.3524),
                "sbp": (0.0102, 0.0094),
                "diabetes": (0.6010, 0.4245),
                "tc": (0.0605, 0.0850),
                "hdl": (-0.3040, -0.3564),
                "age * smoker": (-0.0255, -0.0247),
                "age * sbp": (-0.0004, -0.0005),
                "age * diabetes": (-0.0107, -0.0174),
                "age * tc": (-0.0009, 0.0073),
                "age * hdl": (0.0154, 0.0091),
            },
            link=ProportionalHazardsLink(
                mean=(0.229, 0.0929),
                survival={10: (0.8082, 0.7576)},
                regions={
                    "low": ((-0.52, -0.34), (1.01, 1.19)),
                    "moderate": ((-0.10, 0.01), (1.10, 1.25)),
                    "high": ((0.38, 0.08), (1.09, 1.15)),
                    "very_high": ((0.38, 0.05), (0.69, 0.70)),
                },
            ),
        ),
    ),
)

PREVENT = PublishedEquation(
    name="prevent_base",
    title="PREVENT, base model",
    citation="Khan et al., Circulation 2024;149:430-449",
    population="ages 30 to 79, without CVD",
    ages=(30, 79),
    ranges={
        "tc_mmol": (3.36, 8.28),
        "hdl_mmol": (0.517, 2.59),
        "sbp": (90, 200),
        "egfr": (15, 140),
    },
    inputs=(*COMMON_INPUTS, BP_TREATED, STATIN, TC_MMOL, HDL_MMOL, EGFR),
    by=BY_SEX,
    factors={
        "age": lambda people: (people.age - 55) / 10,
        "nonhdl": lambda people: people.tc_mmol - people.hdl_mmol - 3.5,
        "hdl": lambda people: (people.hdl_mmol - 1.3) / 0.3,
        "sbp_low": lambda people: (np.minimum(people.sbp, 110) - 110) / 20,
        "sbp_high": lambda people: (np.maximum(people.sbp, 110) - 130) / 20,
        "egfr_low": lambda people: (60 - np.minimum(people.egfr, 60)) / 15,
        "egfr_high": lambda people: (90 - np.maximum(people.egfr, 60)) / 15,
    },
    outcomes=(
        Endpoint(
            name="cvd",
            definition="coronary death, non-fatal myocardial infarction, stroke or heart failure",
            competing=True,
            coefficients={
                "1": (-3.307728, -3.031168),
                "age": (0.7939329, 0.7688528),
                "nonhdl": (0.0305239, 0.0736174),
                "hdl": (-0.1606857, -0.0954431),
                "sbp_low": (-0.2394003, -0.4347345),
                "sbp_high": (0.3600781, 0.3362658),
                "diabetes": (0.8667604, 0.7692857),
                "smoker": (0.5360739, 0.4386871),
                "egfr_low": (0.6045917, 0.5378979),
                "egfr_high": (0.0433769, 0.0164827),
                "bp_treated": (0.3151672, 0.2888790),
                "statin": (-0.1477655, -0.1337349),
                "bp_treated * sbp_high": (-0.0663612, -0.0475924),
                "statin * nonhdl": (0.1197879, 0.1502730),
                "age * nonhdl": (-0.0819715, -0.0517874),
                "age * hdl": (0.0306769, 0.0191169),
                "age * sbp_high": (-0.0946348, -0.1049477),
                "age * diabetes": (-0.2705700, -0.2251948),
                "age * smoker": (-0.0787150, -0.0895067),
                "age * egfr_low": (-0.1637806, -0.1543702),
            },
            link=LogisticLink(years=(10,)),
        ),
        Endpoint(
            name="ascvd",
            definition=_ASCVD,
            competing=True,
            coefficients={
                "1": (-3.819975, -3.500655),
                "age": (0.7198830, 0.7099847),
                "nonhdl": (0.1176967, 0.1658663),
                "hdl": (-0.1511850, -0.1144285),
                "sbp_low": (-0.0835358, -0.2837212),
                "sbp_high": (0.3592852, 0.3239977),
                "diabetes": (0.8348585, 0.7189597),
                "smoker": (0.4831078, 0.3956973),
                "egfr_low": (0.4864619, 0.3690075),
                "egfr_high": (0.0397779, 0.0203619),
                "bp_treated": (0.2265309, 0.2036522),
                "statin": (-0.0592374, -0.0865581),
                "bp_treated * sbp_high": (-0.0395762, -0.0322916),
                "statin * nonhdl": (0.0844423, 0.1145630),
                "age * nonhdl": (-0.0567839, -0.0300005),
                "age * hdl": (0.0325692, 0.0232747),
                "age * sbp_high": (-0.1035985, -0.0927024),
                "age * diabetes": (-0.2417542, -0.2018525),
                "age * smoker": (-0.0791142, -0.0970527),
                "age * egfr_low": (-0.1671492, -0.1217081),
            },
            link=LogisticLink(years=(10,)),
        ),
    ),
)

FRAMINGHAM_RECURRENT = PublishedEquation(
    name="framingham2000_recurrent",
    title="Framingham 2000, recurrent CHD",
    citation="D'Agostino et al., Am Heart J 2000;139:272-281",
    population="ages 35 to 74, after a coronary event or an ischaemic stroke",
    ages=(35, 74),
    primary_prevention=False,
    inputs=(*COMMON_INPUTS, TC_MGDL, HDL_MGDL),
    by=BY_SEX,
    factors=_LOG_FACTORS,
    outcomes=(
        Endpoint(
            name="chd",
            definition="coronary death, or further infarction, coronary insufficiency or angina",
            competing=False,
            coefficients={
                "1": (13.537, 4.995),
                "age": (-0.0225, -0.0145),
                "ln(tc_mgdl / hdl_mgdl)": (-0.834, -0.6738),
                "ln(sbp)": (-1.3713, 0),
                "diabetes": (-0.7829, -0.3042),
                "smoker": (-0.3669, 0),
            },
            link=WeibullLink(scale=(1.0313, 0.9994), years=(1, 2, 3, 4)),
        ),
    ),
)

EQUATIONS = {
    equation.name: equation
    for equation in (
        FRAMINGHAM_LIPID,
        FRAMINGHAM_BMI,
        POOLED_COHORT,
        SCORE2,
        SCORE2_OP,
        PREVENT,
        FRAMINGHAM_RECURRENT,
    )
}
