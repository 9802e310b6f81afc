"""The calculator's loopback HTTP server. Inputs arrive in request bodies and are not stored."""

import logging
import re
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import date
from math import isnan
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import pandas as pd
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import ValidationError

from chariot.app.actions import FormState, apply_action, format_date
from chariot.app.form import CalculatorForm
from chariot.app.results import ResultView
from chariot.app.submission import FormSubmission
from chariot.errors import InputError
from chariot.models.horizons import is_horizon_list
from chariot.models.prediction import RESEARCH_ONLY_NOTICE, SYNTHETIC_NOTICE, predict_scenarios
from chariot.models.scenario_prediction import PredictionByAge, ScenarioPrediction
from chariot.models.scenarios import Scenario
from chariot.models.study_model import StudyModel
from chariot.study.base import FrozenModel
from chariot.study.loading import format_validation_errors

LOOPBACK = "127.0.0.1"
MAX_REQUEST_BYTES = 65_536  # a complete form is about 3,000 bytes

SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

logger = logging.getLogger("chariot")


def create_app(model: StudyModel) -> FastAPI:
    """Create the FastAPI application that serves the calculator page and `/api/predict`."""
    form = CalculatorForm(model)
    template = Environment(
        loader=PackageLoader("chariot.app"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template(
        "page.html", globals={"research_only": RESEARCH_ONLY_NOTICE, "synthetic": SYNTHETIC_NOTICE}
    )

    def render_page(state: FormState) -> HTMLResponse:
        """Predict from the form's values, and render the page with the results or the errors."""
        submission = FormSubmission(form, state.form_data)
        return HTMLResponse(
            template.render(
                form=form,
                form_state=state,
                form_data=state.form_data,
                submission=submission,
                results=submission.result and ResultView(submission.result, submission),
                today=format_date(date.today()),
            )
        )

    # FastAPI's documentation pages load remote scripts, and its telemetry could export requests.
    app = FastAPI(openapi_url=None, telemetry={"auto_configure": False})
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"])
    app.middleware("http")(_apply_privacy_policy)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))

    @app.get("/")
    async def show_form() -> HTMLResponse:
        return render_page(FormState(form.build_defaults()))

    @app.post("/")
    async def submit_form(request: Request) -> HTMLResponse:
        """Handle a form submission: apply the pressed button's action and render the page."""
        fields = parse_qsl((await _read_body(request)).decode(errors="replace"))
        return render_page(apply_action(form, {name: value.strip() for name, value in fields}))

    @app.post("/api/predict")
    async def predict_json(request: Request) -> JSONResponse:
        """Return one person's risks as JSON, or HTTP 422 if the request is invalid."""
        try:
            return JSONResponse(
                build_json_response(
                    model, PredictionRequest.model_validate_json(await _read_body(request))
                )
            )
        except ValidationError as error:
            raise HTTPException(422, "; ".join(format_validation_errors(error))) from None
        except InputError as error:
            # The request has one person, so remove the message's reference to a table row.
            raise HTTPException(422, re.sub(r"the table: (row 1, )?", "", str(error))) from None

    # Warm up caches so that the first request is not slower than later ones.
    render_page(FormState(form.build_example()))
    return app


async def _read_body(request: Request) -> bytes:
    """Read the request body, responding with HTTP 413 if it exceeds `MAX_REQUEST_BYTES`."""
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"a request body must be at most {MAX_REQUEST_BYTES:,} bytes")
    return body


async def _apply_privacy_policy(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Add `SECURITY_HEADERS`, and turn unhandled exceptions into a generic HTTP 500 response."""
    try:
        response = await call_next(request)
    except Exception as error:  # log only the type, since the message could contain patient data
        logger.error("The calculator failed on a request: %s", type(error).__name__)
        response = JSONResponse({"detail": "the calculator failed on this request"}, 500)
    response.headers.update(SECURITY_HEADERS)
    return response


def run_server(model: StudyModel, port: int) -> None:
    """Serve the calculator on the loopback interface until interrupted."""
    app = create_app(model)
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(f"cannot use port {port} ({error.strerror}); try --port 0") from None
    # Nagle's algorithm would delay each response body by 40 ms after its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address = f"http://{LOOPBACK}:{listener.getsockname()[1]}/"
    print(f"The calculator is at {address} (Ctrl+C stops it). {RESEARCH_ONLY_NOTICE}", flush=True)
    config = uvicorn.Config(app, access_log=False, log_level="warning", server_header=False)
    with listener, suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


class PredictionRequest(FrozenModel):
    """The body of a request to `/api/predict`."""

    person: dict[str, bool | float | str | None]
    scenarios: tuple[str, ...] = ()
    years: Any = None  # one horizon or a list, which `predict_scenarios` validates
    to_age: float | None = None
    interval: bool = False
    fill_missing: bool = False


def build_json_response(model: StudyModel, request: PredictionRequest) -> dict[str, Any]:
    """Predict one person's current and scenario risks, and return the JSON response body.

    A scenario is a set of interventions. The less obvious keys of the response are:

    - "horizons": if the request has a list of `years`, the risks at each horizon.
    - "estimand": what the risks mean.
    - "filled": the imputed input values.
    - "synthetic": whether the model was fitted to synthetic data.
    """
    if request.interval:
        model.require_intervals()
    person = pd.DataFrame([request.person])
    results = predict_scenarios(
        model, person, request.scenarios, request.years, request.fill_missing, request.to_age
    )
    results[0].require_risks()
    people = results[0].people
    risks = [_serialize_horizon(result, request) for result in results]
    synthetic = model.source.synthetic
    return {
        **({"horizons": risks} if is_horizon_list(request.years) else risks[0]),
        "estimand": model.estimand.to_record(),
        "filled": {name: people.table.values[name].item() for name in people.imputed_masks},
        "synthetic": synthetic,
        "notice": RESEARCH_ONLY_NOTICE + (f" {SYNTHETIC_NOTICE}." if synthetic else ""),
    }


def _serialize_horizon(result: ScenarioPrediction, request: PredictionRequest) -> dict[str, Any]:
    """Return the horizon, if there is one, with the current risk and each scenario's risk.

    At a follow-up visit, "risk_without_change" is the risk had the risk factors kept their
    first-visit values.
    """
    horizon = {"years": result.years, "to_age": request.to_age}
    payload = {key: value for key, value in horizon.items() if value is not None}
    payload |= _serialize_scenario(result, result.current_scenario, request.interval)
    if result.people.is_follow_up:
        payload["risk_without_change"] = float(result.risk_without_change[0])
    scenarios = {
        scenario.name: _serialize_scenario(result, scenario, request.interval)
        for scenario in result.scenarios
    }
    return payload | {"scenarios": scenarios}


def _serialize_scenario(
    result: ScenarioPrediction, scenario: Scenario, with_interval: bool
) -> dict[str, Any]:
    """Return a scenario's risk, optional limits and notes.

    "contributions" has the change in risk that is attributed to each risk factor. For a lifetime
    model, "years_free" is the expected years alive without the outcome.
    """
    payload: dict[str, Any] = {"risk": float(result.predict_risk(scenario)[0])}
    if with_interval:
        limits = result.compute_interval(scenario)[:, 0].tolist()
        payload["lower"], payload["upper"] = (None if isnan(limit) else limit for limit in limits)
    if isinstance(result, PredictionByAge):
        payload["years_free"] = float(result.predict_years_free(scenario)[0])
    contributions = result.compute_contributions(scenario)
    return payload | {
        "contributions": {name: float(values[0]) for name, values in contributions.items()},
        "notes": [text for text, _ in result.iter_notes(scenario)],
    }
