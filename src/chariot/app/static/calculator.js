// Submits the form on every change and displays the response. The server does all calculations.
// Form values are stored in the tab's history state, so that reload and Back preserve them.
const DEBOUNCE_MS = 200; // avoids validating a partly typed number
const REQUEST_TIMEOUT_MS = 8000;
const MAX_VISIT_LENGTH = 50000; // URL-encoded characters; the form must also fit in the request
const getElement = (id) => document.getElementById(id);
const readFormData = () => Object.fromEntries(new FormData(getElement("calculator")));
let debounceTimer, activeController, retryRequest;

// Posts `formData` after `delay` ms, aborting any pending request. `replaceBody` re-renders the
// form as well as the results; `pushHistory` adds a history entry, so that Back undoes the change.
function submitForm(formData, { delay = 0, replaceBody = false, pushHistory = false } = {}) {
  clearTimeout(debounceTimer);
  activeController?.abort();
  const controller = (activeController = new AbortController());
  retryRequest = () => submitForm(formData, { replaceBody, pushHistory });
  const focusedId = document.activeElement.id;
  getElement("answer").setAttribute("aria-busy", "true"); // hides the stale risk immediately
  setFormDisabled(replaceBody);
  debounceTimer = setTimeout(async () => {
    const page = await fetchPage(formData, controller).catch(() => null);
    if (controller !== activeController) return;
    setFormDisabled(false);
    if (!page) return showConnectionError();
    if (replaceBody || page.body.dataset.model !== document.body.dataset.model) {
      replacePageBody(page, replaceBody ? focusedId : document.activeElement.id);
    } else {
      updateLiveElements(page);
    }
    storeFormData(readFormData(), pushHistory);
  }, delay);
}

// A reload while the server is down erases the history state, so sessionStorage keeps a backup.
function storeFormData(formData, pushHistory = false) {
  history[pushHistory ? "pushState" : "replaceState"](formData, "");
  try {
    sessionStorage.setItem("form", JSON.stringify(formData));
  } catch {} // sessionStorage may be disabled
}

function readSessionBackup() {
  try {
    return JSON.parse(sessionStorage.getItem("form"));
  } catch {
    return null;
  }
}

async function fetchPage(formData, controller) {
  const timeoutId = setTimeout(() => controller.abort(), REQUEST_TIMEOUT_MS);
  try {
    const body = new URLSearchParams(formData);
    const response = await fetch("/", { method: "POST", body, signal: controller.signal });
    if (!response.ok) throw new Error(response.statusText);
    return new DOMParser().parseFromString(await response.text(), "text/html");
  } finally {
    clearTimeout(timeoutId);
  }
}

// Input entered while the body is being replaced would be lost.
function setFormDisabled(isDisabled) {
  for (const field of getElement("calculator").elements) field.disabled = isDisabled;
}

function replacePageBody(page, focusedId) {
  for (const element of page.querySelectorAll("noscript")) element.remove();
  document.title = page.title;
  document.body = page.body;
  const field = getElement(focusedId);
  field?.focus({ preventScroll: true });
  if (field?.type === "text") field.selectionStart = field.value.length;
}

function updateLiveElements(page) {
  for (const element of document.querySelectorAll("[data-live]")) {
    element.replaceChildren(...page.getElementById(element.id).childNodes);
  }
  for (const field of document.querySelectorAll("[aria-invalid]")) {
    field.ariaInvalid = page.getElementById(field.id).getAttribute("aria-invalid");
  }
  getElement("answer").removeAttribute("aria-busy");
}

function showConnectionError() {
  getElement("answer").replaceChildren(getElement("silence").content.cloneNode(true));
  getElement("answer").removeAttribute("aria-busy");
  for (const element of document.querySelectorAll(".status, .error")) element.replaceChildren();
  getElement("summary").textContent = "The calculator did not answer";
}

// Builds the file in the browser, so that a visit can be saved even if the server has stopped.
function saveVisit() {
  const saved = new Date().toLocaleDateString("sv"); // the Swedish locale gives YYYY-MM-DD
  const visit = { format: "chariot-visit", version: 1, saved, fields: readFormData() };
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(visit, null, 1)]));
  link.download = `visit-${saved}.json`;
  link.click();
}

async function loadVisit(fileInput) {
  const text = await fileInput.files[0].slice(0, MAX_VISIT_LENGTH).text();
  fileInput.value = "";
  const visitJson = encodeURIComponent(text).length < MAX_VISIT_LENGTH ? text : "";
  const formData = { ...readFormData(), "page-action": "load", "visit-file": visitJson };
  submitForm(formData, { replaceBody: true, pushHistory: true });
}

// Selects `unit` in every empty field that supports it.
function applyUnitToEmptyFields(unit) {
  for (const select of document.querySelectorAll("select[data-unit]")) {
    const isEmpty = [...select.parentNode.querySelectorAll("input")].every((input) => !input.value);
    if (isEmpty && [...select.options].some((option) => option.value === unit)) select.value = unit;
  }
}

document.addEventListener("input", ({ target }) => {
  if (target.type === "file") return target.files.length && loadVisit(target);
  if (target.dataset.ticks) getElement(target.dataset.ticks).checked = true;
  if ("unit" in target.dataset) applyUnitToEmptyFields(target.value);
  for (const name of JSON.parse(target.dataset.clears ?? "[]")) {
    const inputs = getElement(`field-${name}`).parentNode.querySelectorAll("input");
    for (const input of inputs) input.value = "";
  }
  storeFormData(readFormData());
  const delay = target.matches("select, [type=checkbox]") ? 0 : DEBOUNCE_MS;
  submitForm(readFormData(), { delay });
});

document.addEventListener("submit", (event) => {
  event.preventDefault();
  const action = event.submitter?.value;
  const formData = readFormData();
  if (action) {
    submitForm({ ...formData, "page-action": action }, { replaceBody: true, pushHistory: true });
  } else {
    submitForm(formData);
  }
});

const CLICK_HANDLERS = {
  print: () => print(),
  save: saveVisit,
  load: () => getElement("chooser").click(),
  undo: () => history.back(),
  retry: () => retryRequest(),
};

document.addEventListener("click", (event) => {
  if (Object.hasOwn(CLICK_HANDLERS, event.target.id)) CLICK_HANDLERS[event.target.id]();
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  event.preventDefault(); // a new history entry would make Back revert later input
  const linkTarget = getElement(link.getAttribute("href").slice(1));
  linkTarget.focus({ preventScroll: true });
  linkTarget.scrollIntoView({ block: linkTarget.id === "results" ? "start" : "center" });
});

function restoreForm(formData) {
  if (formData) submitForm(formData, { replaceBody: true });
  else storeFormData(readFormData());
}

addEventListener("popstate", ({ state }) => restoreForm(state));
restoreForm(history.state ?? readSessionBackup());
