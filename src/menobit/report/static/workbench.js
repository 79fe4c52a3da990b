// Sends the controls to the server and displays its messages. The server computes every value.

const errorMessage = document.getElementById("error");
const status = document.getElementById("status");
const parts = document.querySelectorAll("[data-part]");
const contentByElement = new Map();
const queuedMethods = new Set(); // the methods whose Measure button was pressed, in order
let abortController;
let measuredMethod; // the method of the request in progress

function applyMessage(message) {
  if (message.error) throw Object.assign(new Error(message.error), { control: message.control });
  for (const [name, max] of Object.entries(message.limits ?? {})) form.elements[name].max = max;
  if (message.stage) {
    status.firstElementChild.textContent = message.stage;
    status.lastElementChild.value = message.done;
  }
  if (!message.part) return;
  const element = document.getElementById(message.part);
  const content = JSON.stringify(message);
  element.classList.remove("stale");
  if (contentByElement.get(element) === content) return;
  contentByElement.set(element, content);
  if (message.figure) return drawFigure(element, message.figure);
  const focused = document.activeElement.closest(`#${element.id} [id]`);
  element.innerHTML = message.html; // the server's templates escape every value
  if (focused) document.getElementById(focused.id)?.focus();
}

async function* fetchMessages(body, signal) {
  if (new Blob([body]).size > form.dataset.maxBytes) {
    const message = `The text is too long: the maximum is ${form.dataset.maxBytes / 1e6} MB.`;
    throw Object.assign(new Error(message), { control: "numbers" });
  }
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(form.action, { method: "POST", body, headers, signal }).catch(() => {
    throw new Error("The server does not respond. Is menobit explore still running?");
  });
  if (!response.ok) throw new Error(`The server rejected the request: ${response.statusText}.`);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = "", chunk; !(chunk = await reader.read()).done; ) {
    const lines = (buffer + chunk.value).split("\n");
    buffer = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

function waitForPaint() {
  return document.hidden || new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
}

function updateMeasureButtons() {
  for (const button of document.querySelectorAll("button[name=measure]")) {
    const isQueued = queuedMethods.has(button.value);
    const queuedLabel = button.value === measuredMethod ? "Measuring" : "Queued";
    button.textContent = isQueued ? queuedLabel : "Measure";
    button.ariaDisabled = isQueued;
  }
}

function showError(error) {
  removeControlMessages("server");
  errorMessage.textContent = error && !error.control ? error.message : "";
  if (error?.control) showControlMessage(error.control, "server", error.message);
}

async function streamResults(signal) {
  [measuredMethod] = queuedMethods;
  updateMeasureButtons();
  status.firstElementChild.textContent = "Working";
  status.lastElementChild.removeAttribute("value");
  const body = JSON.stringify({ ...getSettings(), measure: measuredMethod });
  for await (const message of fetchMessages(body, signal)) {
    if (message.stage && message.done === 0) await waitForPaint(); // shows the results so far
    signal.throwIfAborted();
    applyMessage(message);
    showError(null);
    updateMeasureButtons();
    if (message.finished) return queuedMethods.delete(measuredMethod);
  }
  throw new Error("The server stopped before it had finished. Its terminal may say why.");
}

// Makes one request, and then one for each queued method.
async function runRequests() {
  abortController?.abort(); // the server cancels that request too
  const { signal } = (abortController = new AbortController());
  document.body.dataset.state = "working";
  try {
    do await streamResults(signal);
    while (queuedMethods.size);
    document.body.dataset.state = "ready";
  } catch (error) {
    if (signal.aborted) return;
    queuedMethods.clear();
    showError(error);
    document.body.dataset.state = "failed";
  }
  updateMeasureButtons();
}

function refreshResults() {
  queuedMethods.clear(); // they were for the earlier settings
  parts.forEach((part) => part.classList.add("stale"));
  runRequests();
}

function applyChange(names) {
  // Injected outliers replace weights, so they must not carry over to another vector.
  if (names.includes("source") || names.includes("numbers")) setControl("planted", 0);
  names.forEach((name) => removeControlMessages("link", name));
  refreshResults();
  saveSettings();
}

function loadFile(input) {
  const reader = new FileReader(); // it follows a byte-order mark, UTF-16's included
  reader.onload = () => {
    setControl("numbers", reader.result);
    applyChange(["numbers"]);
  };
  reader.onerror = () => showControlMessage("numbers", "server", reader.error.message);
  if (input.files[0]) reader.readAsText(input.files[0].slice(0, 2 * form.dataset.maxBytes + 2));
  input.value = ""; // or choosing the same file again would fire no event
}

document.addEventListener("input", ({ target }) => {
  if (target.type === "file") loadFile(target);
  else applyChange([target.name]);
});
document.addEventListener("click", ({ target }) => {
  const { set: json = "{}", increment, max } = target.dataset;
  const settings = JSON.parse(json);
  if (increment) settings[increment] = Math.min(Number(form.elements[increment].value) + 1, max);
  Object.entries(settings).forEach((entry) => setControl(...entry));
  if (Object.keys(settings).length) applyChange(Object.keys(settings));
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.submitter?.name === "measure") queuedMethods.add(event.submitter.value);
  if (document.body.dataset.state === "working") updateMeasureButtons();
  else runRequests();
});
addEventListener("hashchange", () => {
  loadSettings();
  refreshResults();
});
loadSettings();
refreshResults();
