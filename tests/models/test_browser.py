"""End-to-end tests of the calculator, served by `chariot serve` and driven in Chromium."""

import json
import math
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from datetime import date
from urllib.parse import urlsplit

import pytest
from lifetime.cohorts import fit_lifetime_model, simulate_gompertz_cohort
from models.equations import PATIENT, RELAPSE_YAML, RELATIVE_LOG_HAZARD, import_equation_text
from models.published_example import EXAMPLE_PERSON, FIRST_VISIT_RISKS, FOLLOW_UP_RISKS
from models.small_model import (
    FIRST_VISIT_VALUES,
    PERSON,
    SBP_OR,
    apply_odds_ratio,
    build_small_model,
    compute_expected_risk,
)
from playwright.sync_api import Error, expect

import chariot

pytestmark = pytest.mark.long

FORM_DATA = {name: str(value) for name, value in PERSON.items() if value != 0}
EXPECTED_RISK = compute_expected_risk(PERSON)


@contextmanager
def run_server(model_file, directory, port="0"):
    """Run `chariot serve` in `directory` and yield its URL.

    On exit, assert that the server wrote no files, and no output after its first line.
    """
    argv = [sys.executable, "-m", "chariot", "serve", "--model", model_file, "--port", port]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(argv, cwd=directory, **options) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
        finally:
            server.terminate()
        assert server.stdout.read() == ""
    assert not list(directory.iterdir())


@pytest.fixture(scope="module")
def server_url(model_file, tmp_path_factory):
    with run_server(model_file, tmp_path_factory.mktemp("served")) as url:
        yield url


def fill_form(page, values):
    """Set each named field: a checkbox for a bool value, otherwise a select or text input."""
    for name, value in values.items():
        field = page.locator(f"#field-{name}")
        if isinstance(value, bool):
            field.set_checked(value)
        elif page.locator(f"select#field-{name}").count():
            field.select_option(value)
        else:
            field.fill(value)


def read_risks(page):
    """Wait for the pending request, and return the displayed percentages as strings."""
    page.wait_for_selector("#answer:not([aria-busy])")
    return [text.removesuffix("%") for text in page.locator("#risks .risk").all_inner_texts()]


def click_button(page, name):
    """Click the button called `name`, and return the risks displayed afterwards."""
    page.get_by_role("button", name=name).click()
    return read_risks(page)


def format_expected_risk(person):
    return f"{100 * compute_expected_risk(person):.2f}"


@pytest.fixture
def page(browser, server_url):
    """A calculator page that displays the risk of `PERSON`."""
    with browser.new_page() as page:
        page.goto(server_url)
        fill_form(page, FORM_DATA)
        assert read_risks(page) == [format_expected_risk(PERSON)]
        yield page


def test_imported_equation_page_shows_risks_and_no_interventions(
    browser, tmp_path, tmp_path_factory
):
    """An imported equation has no interventions, so the page offers no treatment plan."""
    import_equation_text(RELAPSE_YAML, tmp_path).save(model_file := tmp_path / "model.json")
    directory = tmp_path_factory.mktemp("served")
    with run_server(model_file, directory) as url, browser.new_page() as page:
        page.goto(url)
        fill_form(page, {name: str(value) for name, value in PATIENT.items()} | {"smoker": True})
        # The risk is 1 − S₀^exp(PATIENT's centred linear predictor), for baseline survival S₀.
        baseline_survival_by_years = {"5": 0.78, "2": 0.91}
        for years, survival in baseline_survival_by_years.items():
            fill_form(page, {"horizon-years": years})
            assert read_risks(page) == [
                f"{100 - 100 * survival ** math.exp(RELATIVE_LOG_HAZARD):.2f}"
            ]
            expect(page.locator(".lead")).to_contain_text(f"a relapse within {years} years")
        assert "plan" not in page.inner_text("body")


def test_page_reproduces_published_example(browser, published_model_file, tmp_path):
    """The page gives the risks of the CHARIOT paper's worked example, at both visits.

    In field names, `do-` selects an intervention, `amount-` sets its size, and `target-` sets a
    risk factor's goal. Each entry of `plans` edits the form left by the previous one.
    """
    with run_server(published_model_file, tmp_path) as url, browser.new_page() as page:
        page.goto(url)
        fill_form(page, EXAMPLE_PERSON)
        actual = read_risks(page)
        plans = [
            {"do-statin": True},
            {"do-statin": False, "amount-antihypertensive": "5"},
            {"amount-antihypertensive": "10"},
            {"amount-antihypertensive": "15"},
            {"do-antihypertensive": False, "do-smoking_cessation": True},
            {"do-smoking_cessation": False, "do-weight_loss": True},
            {"amount-weight_loss": "10"},
            {"do-weight_loss": False, "target-smoking": "ex", "target-bmi": "26.3"}
            | {"target-nonhdl": "7", "target-sbp": "140"},
        ]
        for plan in plans:  # the last risk shown is the risk under the plan
            fill_form(page, plan)
            actual.append(read_risks(page)[-1])
        assert actual == FIRST_VISIT_RISKS

        click_button(page, "Remember today as the first visit")
        fill_form(page, {"age": "71", "smoking": "ex", "weight_kg": "76.675", "nonhdl": "8"})
        actual = read_risks(page)
        for amount in ("5", "10", "15", "20"):
            fill_form(page, {"amount-antihypertensive": amount})
            actual.append(read_risks(page)[-1])
        assert actual == FOLLOW_UP_RISKS
        # The three icon arrays show the risk with no change since the first visit, today, and under
        # the plan. Each has 100 figures, so `count` is the risk as a rounded percentage.
        for icon_array, count in {"unchanged": 24, "now": 15, "plan": 9}.items():
            expect(page.locator(f"#crowd-{icon_array} .affected")).to_have_count(count)


def test_page_is_keyboard_operable_without_external_requests_or_storage(browser, server_url):
    """The form can be completed by keyboard alone, and no input is put in a URL or stored."""
    with browser.new_page() as page:
        requests, console_messages = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(server_url)
        # A space ticks the checkbox for starting an antihypertensive drug.
        keystrokes_by_field = FORM_DATA | {"do-antihypertensive": " "}
        max_tab_presses = 40
        for _ in range(max_tab_presses):
            page.keyboard.press("Tab")
            focused_field = page.evaluate("document.activeElement.name")
            page.keyboard.type(keystrokes_by_field.pop(focused_field, ""))
            if not keystrokes_by_field:
                break
        page.keyboard.press("Enter")
        # The drug lowers systolic pressure by 10 mmHg, and SBP_OR is the odds ratio per mmHg.
        expected_risks = (EXPECTED_RISK, apply_odds_ratio(EXPECTED_RISK, SBP_OR**-10))
        assert read_risks(page) == [f"{100 * risk:.2f}" for risk in expected_risks]
        assert all(url.startswith(server_url) and "?" not in url for url in requests)
        assert page.context.storage_state() == {"cookies": [], "origins": []}
        assert not console_messages


def test_page_fits_phone_viewport_and_one_printed_page(browser, server_url):
    """A follow-up visit with an intervention fits a 320-pixel screen, and prints on one page."""
    with browser.new_page(viewport={"width": 320, "height": 640}) as page:
        page.goto(server_url)
        first_visit_data = {name: str(value) for name, value in FIRST_VISIT_VALUES.items()}
        fill_form(page, FORM_DATA | {"do-statin": True, "follow-up": True} | first_visit_data)
        # The risks are: with no change since the first visit, today, and with the intervention.
        assert len(read_risks(page)) == 3
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        expect(page.locator("#summary")).to_be_in_viewport()
        expect(page.locator("#summary")).to_contain_text(f"{100 * EXPECTED_RISK:.2f}%")
        expect(page.locator("#summary")).to_contain_text("within 10 years")
        # For the printout, plan a diet (`do-diet`) for a patient who already takes statins.
        fill_form(page, {"do-statin": False, "do-diet": True, "statins": True})
        assert len(read_risks(page)) == 3
        page.emulate_media(media="print")
        expect(page.locator("form")).to_be_hidden()
        for text in ("150 mmHg", "not a medical device", "to synthetic data", "Already on statins"):
            assert text in page.inner_text("body")
        assert re.search(rf"Worked out on \d+ \w+ {date.today().year}", page.inner_text("body"))
        pdf_page_count = len(re.findall(rb"/Type /Page\b", page.pdf(format="A4")))
        assert pdf_page_count == 1


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not on PATH")
def test_every_printed_page_has_synthetic_data_notice(page):
    """Twenty blood pressure scenarios make the printout span several pages.

    Every page must warn that the model uses synthetic data, and every risk must be printed.
    """
    other_scenarios = "\n".join(f"sbp=-{reduction}" for reduction in range(1, 21))
    page.get_by_text("Other scenarios").click()
    fill_form(page, {"do-statin": True, "target-sbp": "130", "other-scenarios": other_scenarios})
    risks = read_risks(page)
    text = subprocess.check_output(["pdftotext", "-layout", "-", "-"], input=page.pdf(format="A4"))
    pdf_pages = text.decode().split("\f")[:-1]  # each page ends with a form feed
    assert len(pdf_pages) > 1
    assert all("synthetic data. These risks describe nobody" in pdf_page for pdf_page in pdf_pages)
    assert "The plan: Start a statin; Systolic blood pressure down to 130 mmHg" in pdf_pages[0]
    assert re.findall(r"(\d+\.\d\d)%", "".join(pdf_pages)) == risks


def test_lifetime_page_fits_phone_viewport(browser, tmp_path, tmp_path_factory):
    """The page shows the risks to age 80 without and with a drug, and the event-free years gained.

    The model's predictors are `age`, `x` and `frail`, whose checkbox is left unticked.
    """
    model = fit_lifetime_model(simulate_gompertz_cohort(1500, seed=1))
    person = {"age": "50", "x": "1"}
    model.save(file := tmp_path / "model.json")
    expected = chariot.predict(model, person | {"frail": 0}, ["drug"], to_age=80).iloc[0]
    directory = tmp_path_factory.mktemp("served")
    viewport = {"width": 320, "height": 640}
    with run_server(file, directory) as url, browser.new_page(viewport=viewport) as page:
        page.goto(url)
        fill_form(page, person | {"do-drug": True, "horizon-years": "to-80"})
        assert read_risks(page) == [f"{100 * expected[name]:.2f}" for name in ("risk", "drug")]
        gain = expected["drug years_free"] - expected.years_free
        expect(page.locator("#gain")).to_contain_text(f"{gain:.1f} years more")
        # One curve of risk by age without the drug, and one with it.
        expect(page.locator("#chart polyline:visible")).to_have_count(2)
        expect(page.locator("#summary")).to_contain_text("by the age of 80")
        assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_form_works_without_javascript(browser, server_url):
    with browser.new_page(java_script_enabled=False) as page:
        page.goto(server_url)
        fill_form(page, FORM_DATA)
        with page.expect_navigation():
            page.get_by_role("button", name="Calculate").click()
        assert read_risks(page) == [f"{100 * EXPECTED_RISK:.2f}"]
        expect(page.locator(".person")).to_be_visible()


def test_input_change_clears_stale_risk_when_server_times_out(page, server_url):
    """An edit hides the old risk at once, and it stays hidden if the server never responds."""
    # Non-HDL cholesterol is total minus HDL: 6.2 − 1.2 = 5, the person's existing value.
    fill_form(page, {"total-nonhdl": "6.2", "hdl-nonhdl": "1.2"})
    assert read_risks(page) == [format_expected_risk(PERSON)]
    expect(page.locator("#status-nonhdl")).to_have_text("Worked out: 5 mmol/L")
    page.clock.install()
    page.route(server_url, lambda route: None)  # leave requests pending
    with page.expect_request(server_url):
        fill_form(page, {"total-nonhdl": "7.2"})
        assert format_expected_risk(PERSON) not in page.inner_text("body")
        assert "Worked out" not in page.inner_text("body")
    page.clock.fast_forward(10_000)  # milliseconds, which exceeds the page's request timeout
    assert not read_risks(page)
    expect(page.locator("#answer")).to_contain_text("did not answer")
    assert "Worked out" not in page.inner_text("body")
    page.unroute_all(behavior="ignoreErrors")
    # The retry uses the edited value: 7.2 − 1.2 = 6.
    assert click_button(page, "Try again") == [format_expected_risk(PERSON | {"nonhdl": 6})]


def test_server_restart_with_different_model_requires_confirmation(
    browser, model_file, tmp_path, tmp_path_factory
):
    """If the server restarts with another model, no risk is shown until the user confirms.

    The second model is `model_file`, titled "A small model". Unlike the first, it uses synthetic
    data and has the predictor atrial fibrillation (`af`).
    """
    real_data_model = build_small_model(excluded=("af",), synthetic=False).model_copy(
        update={"title": "Real"}
    )
    real_data_model.save(tmp_path / "real.json")
    directory = tmp_path_factory.mktemp("served")
    with browser.new_page() as page:
        with run_server(tmp_path / "real.json", directory) as url:
            page.goto(url)
            fill_form(page, FORM_DATA)
            assert read_risks(page)
        # The server has stopped, so the page shows an error instead of risks.
        assert not click_button(page, "New patient")
        expect(page.locator("#answer")).to_contain_text("did not answer")
        with run_server(model_file, directory, port=str(urlsplit(url).port)):
            fill_form(page, {"age": "70"})
            assert not read_risks(page)
            expect(page.locator("header")).to_contain_text("A small model")
            expect(page.locator("#synthetic")).to_be_visible()
            expect(page.locator("#field-age")).to_be_focused()
            fill_form(page, {"af": True})
            assert not read_risks(page)
            assert click_button(page, "Use these details") == [
                format_expected_risk(PERSON | {"age": 70, "af": 1})
            ]


def test_reload_back_and_undo_preserve_form_state(page):
    """A follow-up form is restored after a reload, after leaving the page, and by "Undo"."""
    click_button(page, "Remember today as the first visit")
    # Following this link within the page must not lose the form's state.
    page.get_by_role("link", name="Skip to the results").press("Enter")
    fill_form(page, {"age": "61", "sbp": "140", "do-statin": True})
    expected = read_risks(page)
    # The risks are: with no change since the first visit, today, and with a statin.
    assert len(expected) == 3
    page.reload()
    assert read_risks(page) == expected
    page.goto("about:blank")
    page.go_back()
    assert read_risks(page) == expected
    for button in ("Example", "New patient"):
        assert click_button(page, button) != expected
        page.get_by_role("button", name="Undo").click()
        expect(page.locator("#field-sbp")).to_have_value("140")
        assert read_risks(page) == expected
    # Going back once more restores the form from before the first visit was remembered.
    page.go_back()
    expect(page.locator("#field-follow-up")).not_to_be_checked()
    assert read_risks(page) == [format_expected_risk(PERSON)]


def test_failed_reload_preserves_form_state(page, server_url):
    """Inputs survive a failed reload, but are not restored once "New patient" clears them."""
    page.route(server_url, lambda route: route.abort("connectionrefused"))
    with page.expect_event("load"), pytest.raises(Error, match="CONNECTION_REFUSED"):
        page.reload()
    page.unroute_all()
    page.reload()
    assert read_risks(page) == [format_expected_risk(PERSON)]
    click_button(page, "New patient")
    page.goto("about:blank")
    page.goto(server_url)
    assert not read_risks(page)
    expect(page.locator("#field-age")).to_have_value("")


def test_changed_identity_at_follow_up_requires_confirmation(page):
    """A new sex and age at follow-up suggest another patient, so risks await confirmation."""
    click_button(page, "Remember today as the first visit")
    fill_form(page, {"sex": "male", "age": "45"})
    assert not read_risks(page)
    expect(page.locator("#other-person")).to_contain_text("Sex was female, and is now male")
    page.reload()
    assert not read_risks(page)
    assert click_button(page, "Yes, the same person")[0] == format_expected_risk(
        PERSON | {"sex": "male", "age": 45}
    )
    assert not click_button(page, "New patient")
    for name in ("age", "sbp", "sbp_visit0"):
        expect(page.locator(f"#field-{name}")).to_have_value("")


def test_changed_identity_after_manual_first_visit_requires_confirmation(page):
    """In a follow-up form, lowering the age suggests another patient, so risks await confirmation.

    Here the user types in the first visit's values, instead of having the page remember them.
    """
    fill_form(
        page, {"follow-up": True} | {name: str(value) for name, value in FIRST_VISIT_VALUES.items()}
    )
    # The risks are: with no change since the first visit, and today.
    assert len(read_risks(page)) == 2
    fill_form(page, {"age": "45"})
    assert not read_risks(page)
    expect(page.locator("#other-person")).to_contain_text("Age was 60 years, and is now 45 years")


def load_visit_file(page, path):
    """Upload the saved visit at `path`, and return the risks displayed afterwards."""
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Load visit").click()
    with page.expect_response("**/"):
        chooser.value.set_files(path)
    return read_risks(page)


def test_saved_visit_loads_in_new_page_for_follow_up(page, browser, server_url, tmp_path):
    """A visit saved to a file gives the same risks in a new page, and can start a follow-up."""
    fill_form(page, {"unit-total-nonhdl": "mg/dL", "total-nonhdl": "224", "hdl-nonhdl": "46"})
    fill_form(page, {"af": True, "do-statin": True})
    first_visit_risks = read_risks(page)
    # Non-HDL cholesterol is total minus HDL, at 38.67 mg/dL per mmol/L.
    person = PERSON | {"nonhdl": (224 - 46) / 38.67, "af": 1}
    assert first_visit_risks[0] == format_expected_risk(person)
    with page.expect_download() as download:
        page.get_by_role("button", name="Save visit").click()
    download.value.save_as(file := tmp_path / "visit.json")
    # Replace the saved date, so that the page's notice does not depend on today's date.
    file.write_text(json.dumps(json.loads(file.read_text()) | {"saved": "2020-03-01"}))
    with browser.new_page() as new_page:
        new_page.goto(server_url)
        assert load_visit_file(new_page, file) == first_visit_risks
        expect(new_page.locator("#notice")).to_contain_text("saved on 1 March 2020")
        click_button(new_page, "Start a follow-up from it")
        fill_form(new_page, {"age": "61", "sbp": "140"})
        unchanged_risk = compute_expected_risk(person | {"age": 61})
        # Systolic pressure fell from 150 to 140, and SBP_OR is the odds ratio per mmHg.
        risks = (unchanged_risk, apply_odds_ratio(unchanged_risk, SBP_OR**-10))
        assert read_risks(new_page) == [f"{100 * risk:.2f}" for risk in risks]


@pytest.mark.parametrize(
    "content",
    [b'{"fields": {"age": "70"}}', b"\xff" * 200_000],
    ids=["json_without_format", "large_binary"],
)
def test_invalid_visit_file_leaves_form_unchanged(page, tmp_path, content):
    (file := tmp_path / "other.json").write_bytes(content)
    assert load_visit_file(page, file) == [format_expected_risk(PERSON)]
    expect(page.locator("#notice")).to_contain_text("not a visit")
