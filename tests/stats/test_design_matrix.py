"""Formula parsing, spline knots and operations on the implicit design matrix."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import random_array

from chariot.errors import InputError
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.formula import count_value_frequencies, parse_formula
from chariot.stats.formula.knots import select_knots
from chariot.study.loading import load_study

FACTORS = ["rcs(x, 4)", "y", "log(y)", "fp(z, [-1, 2, 2])", "colour", "site", "flag", "binary"]
FORMULAS = st.lists(
    st.lists(st.sampled_from(FACTORS), min_size=1, max_size=3, unique=True).map(":".join),
    min_size=1,
    max_size=2,
).map(" + ".join)


def simulate_predictors(row_count, seed=0):
    """Simulate three continuous, two categorical and two binary predictors."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "x": rng.normal(50, 10, row_count),
            "y": rng.uniform(1, 2, row_count),
            "z": rng.uniform(1, 3, row_count),
            "colour": rng.choice(["red", "green", "blue"], row_count, p=[0.2, 0.7, 0.1]),
            "site": pd.Categorical(rng.integers(0, 70, row_count)),  # needs over 64 indicator bits
            "flag": rng.random(row_count) < 0.3,
            "binary": rng.integers(0, 2, row_count),
        }
    )


def build_sum_formula(term_count):
    """Return the formula "x0 + x1 + ..." with `term_count` terms."""
    return " + ".join(f"x{index}" for index in range(term_count))


def list_column_names(formula, frame=None):
    """Return the design matrix's column names. `frame` defaults to simulated predictors."""
    return (
        parse_formula(formula)
        .build_model_spec(simulate_predictors(200) if frame is None else frame)
        .column_names
    )


@given(FORMULAS, st.sampled_from(["x", "colour", "site", "flag"]))
def test_design_matrix_operations_match_dense_matrix(formula, copied_variable):
    """`DesignMatrix` computes its products without storing the full matrix. Compare with NumPy.

    First overwrite one variable in 100 rows, as imputation does, to check that its terms are
    updated.
    """
    frame = simulate_predictors(300)
    rng = np.random.default_rng(1)
    spec = parse_formula(formula).build_model_spec(frame)
    design = DesignMatrix(spec, frame)
    design.copy_values(copied_variable, targets=np.arange(100), sources=np.arange(100, 200))
    frame.loc[:99, copied_variable] = frame.loc[100:199, copied_variable].to_numpy()
    matrix = spec.build_matrix(frame) - design.column_centres
    beta = rng.normal(size=matrix.shape[1])
    weights = rng.poisson(1, 300).astype(float)
    group_weights = random_array((300, 7), density=0.3, format="csr", rng=rng)  # rows by groups
    with_intercept = np.column_stack([np.ones(300), matrix])
    tolerances = {"rtol": 1e-9, "atol": 1e-6}
    assert_allclose(design.compute_linear_predictor(beta), matrix @ beta, **tolerances)
    assert_allclose(
        design.compute_linear_predictor(beta, rows=np.array([5, 2])),
        matrix[[5, 2]] @ beta,
        **tolerances,
    )
    signed_weights = weights - 1
    assert_allclose(
        design.compute_weighted_sums(signed_weights), signed_weights @ matrix, **tolerances
    )
    assert_allclose(
        design.compute_cross_products(weights),
        with_intercept.T * weights @ with_intercept,
        **tolerances,
    )
    assert_allclose(
        design.compute_grouped_sums(group_weights, weights),
        group_weights.T @ (matrix.T * weights).T,
        **tolerances,
    )


def test_cross_products_are_identical_across_thread_counts(monkeypatch):
    frame = simulate_predictors(50_000)
    spec = parse_formula("rcs(x, 4) * (colour + flag + y)").build_model_spec(frame)
    cross_products = []
    for thread_count in (1, 2):
        monkeypatch.setenv("NUMBA_NUM_THREADS", str(thread_count))
        cross_products.append(DesignMatrix(spec, frame).compute_cross_products(frame.z.to_numpy()))
    assert_array_equal(*cross_products)


@pytest.mark.parametrize(("sex", "parameter_count"), [("female", 162), ("male", 158)])
def test_default_study_has_published_parameter_counts(sex, parameter_count):
    """The default formula has as many coefficients as the published CHARIOT model for each sex."""
    from chariot.cohort.patients import build_group_formula

    study = load_study()
    frame = pd.DataFrame(
        {
            predictor.name: pd.Categorical(np.resize(predictor.levels, 99), predictor.levels)
            if predictor.levels
            else np.arange(99)
            for predictor in study.predictors
        }
    )
    assert len(build_group_formula(study, sex).build_model_spec(frame).columns) == parameter_count


def test_reference_level_is_first_category_or_most_frequent_value():
    """ "green" is the most frequent colour, so is the reference unless an order is declared."""
    assert list_column_names("colour") == ["colourblue", "colourred"]
    ordered = simulate_predictors(200).astype(
        {"colour": pd.CategoricalDtype(["red", "green", "blue"])}
    )
    assert list_column_names("colour", ordered) == ["colourgreen", "colourblue"]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y * colour", ["y", "colourblue", "colourred", "y:colourblue", "y:colourred"]),
        ("y:colour", ["y:colourgreen", "y:colourblue", "y:colourred"]),
        ("rcs(x, 3) + x:flag + flag:x", ["x", "x'", "x:flag"]),
    ],
)
def test_interactions_are_coded_as_in_r(formula, expected):
    """Without its main effects, `y:colour` keeps every level. `x'` is a nonlinear spline term."""
    assert list_column_names(formula) == expected


def test_fractional_polynomials_follow_roystons_convention():
    frame = pd.DataFrame({"z": [2.0, 3.0]})
    matrix = parse_formula("fp(z, [0, 0, -2, -2])").build_model_spec(frame).build_matrix(frame)
    # Power 0 means log(z), and a repeated power multiplies the previous term by log(z).
    assert_allclose(matrix[0], [np.log(2), np.log(2) ** 2, 1 / 4, np.log(2) / 4])


def test_knots_match_hmisc_with_ties_at_minimum(survival_reference):
    """Many patients enter on the first day, so calendar time is heavily tied at its minimum.

    The expected four knots are from R's Hmisc.
    """
    knots = select_knots(*count_value_frequencies(survival_reference.patients.caltime), 4)
    assert knots == pytest.approx((3, 291, 2718, 5125.8))


@given(
    st.lists(st.integers(0, 12), min_size=30, max_size=90), st.integers(3, 5), st.integers(0, 900)
)
def test_knots_are_increasing_and_cover_data_with_heavy_ties(values, knot_count, zero_count):
    """Despite `zero_count` tied zeros, at most half the nonzero values are below the first knot.

    If too many quantiles are tied, twice as many are tried, so the number of knots can double.
    """
    values = pd.Series([*values, *range(4), *[0] * zero_count])  # at least 4 distinct values
    knots = select_knots(*count_value_frequencies(values), knot_count)
    assert 3 <= len(knots) <= knot_count * 2
    assert (np.diff(knots) > 0).all()
    interior_values = values[values > 0] if knots[0] > 0 else values
    assert (interior_values < knots[0]).mean() <= 0.5


def test_knots_of_tied_counts_match_hmisc(reference_directory):
    """Five knots are requested for a count of lymph nodes. As in R's Hmisc, ties leave four."""
    nodes = pd.read_csv(reference_directory / "validation/rotterdam.csv").nodes
    assert select_knots(*count_value_frequencies(nodes), 5) == (0, 1, 3, 12)


def test_formula_supports_arithmetic_and_non_identifier_names():
    frame = simulate_predictors(50).rename(columns={"x": "sys bp", "y": "lambda", "z": "flc.grp"})
    formula = "log(`sys bp`) + lambda + sqrt(flc.grp) + I(lambda^2 / flc.grp) + I(colour == 'red')"
    spec = parse_formula(formula).build_model_spec(frame)
    y = frame["lambda"]
    z = frame["flc.grp"]
    expected = [np.log(frame["sys bp"]), y, z**0.5, y**2 / z, frame.colour == "red"]
    assert_allclose(spec.build_matrix(frame), np.transpose(expected))
    assert spec.column_names[2:4] == ["sqrt(flc.grp)", "I(lambda^2 / flc.grp)"]
    assert spec.variables == ["sys bp", "lambda", "flc.grp", "colour"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("time ~ x", "`~`"),
        ("x + (y", "cannot read the formula"),
        ("x + absent", "column absent"),
        ("print('hello')", "read print"),
        ("I(x.__class__())", "cannot read"),
        ("x + x^2", r"I\(x\^2\)"),
        ("x**3", "not arithmetic"),
        ("x*x", r"I\(x\*x\)"),
        ("x/10", r"I\(x/10\)"),
        ("x/y", r"I\(x/y\)"),
        ("x - y", r"I\(x-y\)"),
        ("x - 50", "not arithmetic"),
        ("2*x", "not arithmetic"),
        ("rcs(x, 2)", "3 to 20.*knots"),
        ("rcs(x, [3, 2, 1])", "3 to 20 increasing"),
        ("rcs(colour, 3)", "colour.*numbers"),
        ("rcs(binary, 3)", "binary.*distinct"),
        ("rcs(x, 3) + rcs(x, 4):flag", "splines of x"),
        ("rcs(x, 20) * rcs(y, 20) * site", "2,000 columns"),
        pytest.param(
            "*".join(f"v{n}" for n in range(40)), "2,000 columns", id="40-way interaction"
        ),
        pytest.param("x + " * 60_000, "200,000 characters", id="too many characters"),
        pytest.param(build_sum_formula(2001), "2,000 columns", id="too many terms"),
        pytest.param(f"I({build_sum_formula(1000)})", "200 nested", id="1,000 operands"),
        pytest.param(f"I({build_sum_formula(20_000)})", "200 nested", id="20,000 operands"),
        pytest.param(build_sum_formula(1000).replace("+", ":"), "200 nested", id="1,000 factors"),
    ],
)
def test_invalid_formula_raises_input_error(formula, message):
    with pytest.raises(InputError, match=message):
        list_column_names(formula)


@pytest.mark.parametrize("term_count", [1000, 2000])
def test_long_sum_is_accepted_up_to_column_limit(term_count):
    """A design matrix may have up to 2,000 columns."""
    expected = [f"serum_protein_{index}" for index in range(term_count)]
    assert (
        list_column_names(" + ".join(expected), pd.DataFrame(0.5, index=range(2), columns=expected))
        == expected
    )


def test_long_sums_combine_with_other_operators():
    """Formulas with hundreds of terms still support interaction, removal and arithmetic."""
    # 999 main effects, `treated`, and 999 interactions.
    assert len(parse_formula(f"({build_sum_formula(999)}) * treated").terms) == 1999
    assert parse_formula(f"{build_sum_formula(2000)} - x0").variables[0] == "x1"
    frame = pd.DataFrame(1.0, index=range(2), columns=[f"x{index}" for index in range(200)])
    # `I(...)` is arithmetic, so it adds the 200 ones.
    assert_array_equal(
        parse_formula(f"I({build_sum_formula(200)})").build_model_spec(frame).build_matrix(frame),
        200,
    )


def test_unused_levels_do_not_trigger_identifier_check():
    """A column with almost as many levels as rows is rejected as a probable patient identifier.

    Unused levels do not count towards that check, but do count towards the limit of 2,000 columns.
    """
    frame = pd.DataFrame({"site": pd.Categorical([0, 1] * 5, categories=range(100))})
    assert len(list_column_names("site", frame)) == 99  # every level but the reference
    with pytest.raises(InputError, match=r"site.*2,001 levels.*2,000"):
        list_column_names(
            "site", pd.DataFrame({"site": pd.Categorical([0, 1], categories=range(2001))})
        )
