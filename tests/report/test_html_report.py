"""The default study's HTML report, rendered in Chromium and printed to PDF."""

import base64
import re
import subprocess
import unicodedata

import pandas as pd
import pytest

A4_TEXT_WIDTH = 680  # pixels in 180 mm
CELL_TEXT_SCRIPT = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
GROUPS = ("Women", "Men")


@pytest.fixture(scope="module")
def shared_page(browser, small_study):
    """Return a browser page with the report loaded, shared by this module's tests."""
    tab = browser.new_page()
    tab.goto((small_study.release / "report.html").as_uri())
    return tab


@pytest.fixture
def page(shared_page):
    """Return the shared page, reset to a desktop screen."""
    shared_page.emulate_media(media="screen")
    shared_page.set_viewport_size({"width": 1280, "height": 800})
    return shared_page


@pytest.fixture
def print_to_text(find_program, tmp_path):
    """Return a function that prints to PDF and returns each page's text, without its number."""

    def extract_pdf_pages(page):
        path = tmp_path / "report.pdf"
        page.emulate_media(media="print")
        page.pdf(path=path, prefer_css_page_size=True)
        text = subprocess.check_output(
            [find_program("pdftotext"), "-raw", path, "-"], encoding="utf-8"
        )
        pdf_pages = map(normalize_text, text.split("\f")[:-1])
        return [
            pdf_page.removesuffix(str(page_number))
            for page_number, pdf_page in enumerate(pdf_pages, start=1)
        ]

    return extract_pdf_pages


def normalize_text(text):
    """Remove whitespace and hyphens and expand ligatures, all of which PDF extraction alters."""
    return re.sub(r"[\s-]", "", unicodedata.normalize("NFKC", text))


def read_texts(page, selector):
    return page.locator(selector).all_text_contents()


def read_table_by_title(page, title):
    """Return the text of the first table after the heading `title`, as a data frame."""
    rows = page.locator(f'xpath=(//h3[.="{title}"]/following::table)[1]//tr')
    headings, *body = rows.evaluate_all(CELL_TEXT_SCRIPT)
    return pd.DataFrame(body, columns=headings)


def read_summary_table(page):
    """Return the text of the summary's table, indexed by its row labels."""
    headings, *body = page.locator("#findings tr").evaluate_all(CELL_TEXT_SCRIPT)
    return pd.DataFrame(body, columns=headings).set_index("")


def test_summary_fits_first_viewport(page):
    """The summary is visible without scrolling, in a window 800 pixels high."""
    box = page.locator("#findings").bounding_box()
    assert box["y"] + box["height"] <= 800


@pytest.mark.parametrize(
    ("warning_text", "section_title"),
    [
        ("Fewer development patients", "Sample size"),
        ("cut down from its formula", "Where the model departs from its formula"),
        ("Non-HDL cholesterol", "The cohort at baseline"),
    ],
)
def test_summary_warning_links_to_its_section(page, warning_text, section_title):
    link = page.locator("#findings li").filter(has_text=warning_text).locator("a")
    assert page.locator(link.get_attribute("href")).text_content() == section_title


def test_summary_matches_findings_file(page, small_study):
    """Every table cell and warning in the HTML summary also appears in findings.txt."""
    findings_text = normalize_text((small_study.release / "findings.txt").read_text())
    for text in read_texts(page, "#findings :is(td, li span)"):
        assert normalize_text(text) in findings_text


def test_print_includes_every_figure_and_collapsed_table(page, print_to_text, small_study):
    """Collapsed tables (class `folded`) are hidden on screen, but must appear in the PDF."""
    assert page.locator(".folded").count() > 0
    assert page.locator(".folded:visible").count() == 0
    pdf_text = "".join(print_to_text(page))
    # The report prints each figure's file name.
    for figure in small_study.release.glob("figures/*.png"):
        assert f"figures/{figure.name}" in pdf_text
    assert [
        cell for cell in set(read_texts(page, "td")) if normalize_text(cell) not in pdf_text
    ] == []


def test_no_table_exceeds_a4_width(page):
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_TEXT_WIDTH, "height": 1000})
    widths = page.locator("table").evaluate_all("tables => tables.map(table => table.offsetWidth)")
    assert 0 < min(widths) <= max(widths) <= A4_TEXT_WIDTH


def test_page_break_does_not_separate_title_from_figure(browser, shared_page, print_to_text):
    """No PDF page ends with a title or its introduction, leaving the figure on the next page.

    To provoke this, filler pushes each title so far down a page that its figure cannot fit.
    """
    page = browser.new_page()
    page.goto(shared_page.url)
    filler = '<div style="break-before: page; height: 210mm">filler</div>'
    # Select the headings that are followed by an introduction (class `lead`) and a figure.
    titles = page.locator("main :not(.lead) + h3:has(+ .lead + figure)")
    assert titles.count() > 5
    titles.evaluate_all(
        "(titles, html) => titles.forEach(title => title.insertAdjacentHTML('beforebegin', html))",
        filler,
    )
    # Other studies can have longer introductions, so lengthen these.
    page.locator("h3 + .lead:has(+ figure)").evaluate_all(
        "leads => leads.forEach(lead => lead.append(' More words.'.repeat(25)))"
    )
    heading_texts = tuple(map(normalize_text, read_texts(page, "main :is(h2, h3, .lead)")))
    assert all(heading_texts)  # an empty string would match the end of every page
    pages_ending_in_heading = [text for text in print_to_text(page) if text.endswith(heading_texts)]
    assert [text[-80:] for text in pages_ending_in_heading] == []  # shows their ends on failure


def test_phone_viewport_has_no_horizontal_scroll(page):
    """At 390 pixels wide, the page fits even with every collapsed table (`folded`) expanded."""
    page.set_viewport_size({"width": 390, "height": 800})
    toggle_script = "(elements, open) => elements.forEach(element => { element.open = open })"
    page.locator("details").evaluate_all(toggle_script, True)
    hidden_count = page.locator(".folded:not(:visible)").count()
    width = page.evaluate("document.documentElement.scrollWidth")
    page.locator("details").evaluate_all(toggle_script, False)
    assert (hidden_count, width) == (0, 390)


@pytest.mark.parametrize("group", GROUPS)
def test_summary_values_match_released_tables(page, small_study, group):
    """For each sex (`group`), the summary agrees with the report's tables and the CSV file."""
    summary = read_summary_table(page)
    performance = read_table_by_title(page, "Performance at each horizon").set_index("Measure")
    csv_performance = (
        small_study.read_table("performance").query("years == 10").set_index(["measure", "group"])
    )
    baseline = read_table_by_title(page, "The cohort at baseline")
    for measure in ("Harrell's C", "Observed/expected", "Calibration slope"):
        cell = summary[group][measure]
        assert cell == performance[group][f"{measure}, 10 years"]
        # The tolerance allows for the report's rounding.
        assert list(map(float, re.findall(r"-?[\d.]+", cell))) == pytest.approx(
            csv_performance.loc[(measure, group), ["estimate", "lower", "upper"]].tolist(),
            rel=0.006,
        )
    # Row 1 of the baseline table is the event count, followed by its percentage.
    events = baseline[f"{group} (N\N{NBSP}=\N{NBSP}{summary[group]['People']})"][1]
    assert events.split()[0] == summary[group]["Events in all follow-up"]


@pytest.mark.parametrize("group", GROUPS)
def test_development_sample_size_is_consistent_across_sections(page, group):
    """For each sex (`group`), every section gives the same patient and event counts."""
    sizes = read_table_by_title(page, "Sample size").set_index("Size")[group]
    split = read_table_by_title(page, "Development beside validation patients")
    optimism = read_table_by_title(page, "Optimism")
    methods = " ".join(read_texts(page, "blockquote"))
    summary = " ".join(read_texts(page, "#findings li"))
    patients = sizes["Development patients"]
    events = sizes["Their events"]
    formula_parameter_count = sizes["Parameters in the formula"]
    fitted_parameter_count = sizes["Parameters fitted"]
    required_patients = sizes["Patients needed for those"]  # for the fitted parameters
    percentage = sizes["Share of that second size reached"]  # patients / required_patients
    # Row 1 of this table is the event count, followed by its percentage.
    development_column = split[f"{group}, development (N\N{NBSP}=\N{NBSP}{patients})"]
    assert development_column[1].split()[0] == events
    assert set(optimism.Events[optimism.Group == group]) == {events}
    assert f"{patients} patients with {events} events ({group})" in methods
    assert f"was {required_patients} patients, which was not met with {patients}" in methods
    assert f"{group} {patients} of {required_patients} ({percentage})" in summary
    assert (
        f"{group} from {formula_parameter_count} to {fitted_parameter_count} parameters" in summary
    )


def test_subgroup_panel_matches_table_row(page):
    """Each subgroup's calibration plot shows its table row's size and observed/expected ratio."""
    rows = read_table_by_title(page, "Performance in subgroups")
    assert len(rows) == 4  # two sexes by two age bands
    for row in rows.to_dict("records"):
        image = page.get_by_alt_text(f"Calibration in subgroups: {row['Group']}, Age, 10 years")
        _data_url_header, _, encoded_svg = image.get_attribute("src").partition(",")
        svg = base64.b64decode(encoded_svg).decode()
        ratio = row["Observed/expected, 10 years"].split()[0]
        # "<" ends an SVG text element, and [^O]* skips the markup before the next "O/E" label.
        assert re.search(f"n = {row['Patients']}<[^O]*O/E {ratio}<", svg)


def test_effect_size_sentence_matches_its_table(page, small_study):
    """The report states the largest relative change in mean risk in a sensitivity analysis.

    That analysis scales the assumed treatment effects by `multiple`; 1 is the main analysis.
    """
    means = small_study.read_table("effect_sizes").query("key == 'mean_risk'")
    means = means.pivot(index="multiple", columns="group", values="estimate")
    max_change = max((means / means.loc[1] - 1).to_numpy().ravel(), key=abs)
    assert (
        f"largest relative change in mean risk is {max_change:+.1%}"
        in page.locator("main").text_content()
    )


def test_methods_text_names_outcome_and_fitted_predictors(page):
    """The methods text names the outcome and predictors, and says which predictors were dropped."""
    methods = " ".join(read_texts(page, "blockquote"))
    assert "coronary heart disease, ischaemic stroke or transient ischaemic attack" in methods
    dropped_text = " ".join(re.findall(r"The model left out [^.]*", methods))
    for row in read_table_by_title(page, "The predictors as they were fitted").itertuples():
        if "×" not in row.Predictor:  # not an interaction
            assert row.Predictor in methods
            assert (row.Predictor in dropped_text) == ("left out" in (row.Women, row.Men))


def test_checklists_prompt_author_and_report_unmet_sample_size(page):
    """TRIPOD+AI items that need the author's input have a placeholder.

    The test cohort is small, so PROBAST+AI item 4.1 reports that the sample size was not met.
    """
    answers = read_table_by_title(page, "TRIPOD+AI").set_index("Item").Answer
    assert all("[Author: " in answers[item] for item in ("10", "15", "20a", "20b", "22"))
    sample_size_item = read_table_by_title(page, "PROBAST+AI").query("Item == '4.1'")
    assert "not met" in sample_size_item.Evidence.iloc[0]


def test_report_shows_labels_and_no_internal_names(page):
    text = page.locator("body").text_content()
    forbidden_patterns = [
        r"ethnicity[a-z]|\bfhcvd|caltime",  # column names, instead of their labels
        r"\w''",  # the name of a spline term, such as age''
        r"\de-\d\d",  # scientific notation, such as 1e-05
        r"\b1 years",  # a wrong plural
        r"\(everyone",  # the placeholder name for an ungrouped cohort
        r"\bnan\b|<NA>",  # unformatted missing values
    ]
    assert not re.findall("|".join(forbidden_patterns), text)
    # Visits and predictors have readable labels. The report's example person is aged 70.
    assert "Visit 1, after 1 year" in set(read_table_by_title(page, "Performance at visits").Visit)
    person = read_table_by_title(page, "An example of intervening: the person").set_index(
        "Predictor"
    )
    assert person["First visit"]["Age (years)"] == "70"
