// Synchronizes the controls' values between the form, the URL fragment and sessionStorage.

const form = document.getElementById("controls");
const linkMessage = document.getElementById("link-message");
const defaults = getSettings();
const controlNames = new Set([...form.elements].map(({ name }) => name).filter(Boolean));
const RESTORE_HASH = "#restore"; // selects this view's settings from sessionStorage
const MAX_HASH_LENGTH = 1e6; // Chromium drops a URL of over 2 MB

function getSettings() {
  return Object.fromEntries(new FormData(form));
}

function setControl(name, value) {
  const control = form.elements[name];
  if (control.type === "checkbox") control.checked = value === control.value;
  else control.value = value;
}

// `origin` is "link" for a value that the control cannot take, or "server" for one it rejected.
function showControlMessage(name, origin, text) {
  const [control] = document.getElementsByName(name);
  const message = document.createElement("p");
  Object.assign(message, { id: `${name}-${origin}-message`, className: "warning", role: "alert" });
  Object.assign(message.dataset, { control: name, origin });
  message.textContent = text;
  control.closest("form > *, section > *").after(message);
  control.setAttribute("aria-describedby", message.id);
  if (origin === "server") control.ariaInvalid = true;
  message.scrollIntoView({ block: "nearest" });
}

function removeControlMessages(origin, name) {
  for (const message of document.querySelectorAll(`[data-origin=${origin}]`)) {
    if (name !== undefined && message.dataset.control !== name) continue;
    const [control] = document.getElementsByName(message.dataset.control);
    control.removeAttribute("aria-describedby");
    control.ariaInvalid = null;
    message.remove();
  }
}

function loadSettings() {
  const isRestoring = location.hash === RESTORE_HASH;
  const requested = new Map(
    isRestoring
      ? JSON.parse(sessionStorage.getItem(location.pathname))
      : new URLSearchParams(location.hash.slice(1)),
  );
  form.elements.start?.setAttribute("max", 65536); // until the server sends the vector's length
  removeControlMessages("link");
  for (const name of controlNames) {
    const fallback = defaults[name] ?? "";
    const value = requested.get(name) ?? fallback;
    setControl(name, value);
    // A text area takes any value, though it normalizes line breaks.
    if (name === "numbers" || (getSettings()[name] ?? "") === value) continue;
    setControl(name, fallback);
    const text = `The link's ${name}=${value.slice(0, 60)} is not valid. Using ${fallback || "off"}.`;
    showControlMessage(name, "link", text);
  }
  if (isRestoring) return saveSettings();
  storeSettings();
  const unknownNames = [...requested.keys()].filter((name) => !controlNames.has(name));
  linkMessage.textContent = unknownNames.length
    ? `The link has settings that this view lacks: ${unknownNames.join(", ").slice(0, 100)}.`
    : "";
}

function storeSettings() {
  const changed = Object.entries(getSettings()).filter(([name, value]) => value !== defaults[name]);
  const json = JSON.stringify(changed);
  // Text that is too long for the server may be too long for the storage as well.
  if (json.length <= form.dataset.maxBytes) sessionStorage.setItem(location.pathname, json);
  return changed;
}

function saveSettings() {
  const hash = `#${new URLSearchParams(storeSettings())}`;
  const fits = hash.length <= MAX_HASH_LENGTH;
  history.replaceState(null, "", fits ? hash : RESTORE_HASH);
  linkMessage.textContent = fits ? "" : "These numbers are too long for a link. This tab keeps them.";
}

addEventListener("pageshow", storeSettings); // a page that Back restores does not load again
