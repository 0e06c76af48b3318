// The page works without this script. It adds copy buttons, and updates the page in place instead of loading it again.
"use strict";

const INITIAL_POLL_INTERVAL_MS = 1000;
const MAX_POLL_INTERVAL_MS = 15000;
const IDLE_POLL_INTERVAL_MS = 60000;
const DOWNLOAD_FRAME_LIFETIME_MS = 300000;
const main = document.querySelector("main");
const announcer = document.getElementById("announcer");
// The time of the last input in each form that has unsaved input, by the form's id.
const lastInputTimes = new Map();
let pollTimer;
// Increases with every refresh and every applied response, so that a slow refresh cannot restore an older state.
let updateCount = 0;

const queryElements = (selector, root = document) => [...root.querySelectorAll(selector)];
const getNodeKey = (node) => `${node.nodeName}#${node.id ?? ""}`;

// Changes `current` to equal `next`. Nodes that are in both are reused, so they keep their focus and their input.
// `submittedForm` is the form to which `next` is the response, if any.
function patchNode(current, next, submittedForm) {
  if (!(current instanceof Element)) {
    if (current.nodeValue !== next.nodeValue) current.nodeValue = next.nodeValue;
    return;
  }
  // Such a form also keeps its revision, so that saving it conflicts with a change that the user has not seen.
  const isInUse = lastInputTimes.has(current.id) || current.hasAttribute("aria-busy");
  if (isInUse && current !== submittedForm) return;
  const keepsOpenState = current.matches("details") && !current.contains(submittedForm);
  for (const name of new Set([...current.getAttributeNames(), ...next.getAttributeNames()])) {
    if (name === "open" && keepsOpenState) continue;
    if (!next.hasAttribute(name)) current.removeAttribute(name);
    else if (current.getAttribute(name) !== next.getAttribute(name)) current.setAttribute(name, next.getAttribute(name));
  }
  patchChildren(current, next, submittedForm);
}

function patchChildren(current, next, submittedForm) {
  const unmatchedByKey = new Map();
  for (const node of current.childNodes) {
    const key = getNodeKey(node);
    if (!unmatchedByKey.has(key)) unmatchedByKey.set(key, []);
    unmatchedByKey.get(key).push(node);
  }
  const pairs = [...next.childNodes].map((node) => [unmatchedByKey.get(getNodeKey(node))?.shift(), node]);
  const retainedNodes = new Set();
  for (const node of [...unmatchedByKey.values()].flat()) {
    if (shouldRetain(node, submittedForm)) retainedNodes.add(node);
    else node.remove();
  }
  // Moving an element would take its focus away, so only text is moved past the elements that are reused.
  let position = current.firstChild;
  for (const [match, nextNode] of pairs) {
    const node = match ?? nextNode;
    const isElement = node instanceof Element;
    while (position && position !== node && (retainedNodes.has(position) || (isElement && !(position instanceof Element)))) {
      position = position.nextSibling;
    }
    if (node === position) position = position.nextSibling;
    else current.insertBefore(node, position);
    if (match) patchNode(match, nextNode, submittedForm);
  }
}

// The server sends a form's result only once, and a secret only to the session that created it.
function shouldRetain(node, submittedForm) {
  if (!(node instanceof Element) || node.contains(submittedForm)) return false;
  const { sessionToken } = node.dataset;
  return node.hasAttribute("data-result") || Boolean(sessionToken && sessionToken !== document.body.dataset.token);
}

function applyPage(page, submittedForm = null) {
  const getStatuses = () => queryElements("[data-status]").map((badge) => `${badge.dataset.status}: ${badge.textContent}`);
  const oldStatuses = getStatuses();
  const focusedElement = document.activeElement;
  const focusedSection = focusedElement?.closest("section");
  updateCount += 1;
  document.body.dataset.token = page.body.dataset.token;
  enableControls(page);
  patchChildren(main, page.querySelector("main"), submittedForm);
  updateTablePicker();
  for (const notice of queryElements("section:not([data-busy]) #notice[data-progress]")) notice.remove();
  if (!focusedElement?.isConnected) focusedSection?.querySelector("h2").focus({ preventScroll: true });
  const changedStatuses = getStatuses().filter((status) => !oldStatuses.includes(status));
  if (changedStatuses.length) announcer.textContent = changedStatuses.join(". ");
}

// Returns `link` for a download, `page` for this user's page, and otherwise `alertId` and perhaps a `reason`.
async function sendRequest(url, options = {}) {
  try {
    const response = await fetch(url, { ...options, headers: { "X-Requested-With": "fetch" } });
    if (response.ok && response.headers.get("Content-Type").includes("json")) return { link: await response.json() };
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const { user } = page.body.dataset;
    if (user === document.body.dataset.user) return { page, isSuccess: response.ok };
    if (user || response.status === 401) return { alertId: user ? "session-replaced" : "session-ended" };
    return { alertId: "unavailable", reason: page.getElementById("reason")?.textContent ?? "Try again in a minute." };
  } catch {
    return { alertId: "unavailable", reason: "Check your connection, and try again." };
  }
}

function showAlert(alertId) {
  for (const alert of queryElements("#alerts > :not([data-result])")) alert.hidden = alert.id !== alertId;
  if (alertId === "unavailable") return;
  // Nothing that is displayed as in progress will be updated.
  for (const element of queryElements("[data-progress]")) element.remove();
  for (const section of queryElements("[data-busy]")) section.removeAttribute("data-busy");
  for (const badge of queryElements("[data-active]")) Object.assign(badge, { className: "badge neutral", textContent: "Unknown" });
}

async function refreshPage(nextDelayMs = INITIAL_POLL_INTERVAL_MS) {
  const initialUpdateCount = ++updateCount;
  const response = await sendRequest(location.pathname + location.search);
  if (initialUpdateCount !== updateCount) return;
  if (response.page) applyPage(response.page);
  else showAlert(response.alertId);
  if (response.page || response.alertId === "unavailable") schedulePoll(nextDelayMs);
}

function schedulePoll(delayMs = INITIAL_POLL_INTERVAL_MS) {
  clearTimeout(pollTimer);
  const isIdle = !document.querySelector("[data-busy], #unavailable:not([hidden])");
  const pollIfVisible = () => document.hidden || refreshPage(Math.min(delayMs * 1.2, MAX_POLL_INTERVAL_MS));
  pollTimer = setTimeout(pollIfVisible, isIdle ? IDLE_POLL_INTERVAL_MS : delayMs);
}

// Each download gets its own frame, because a navigation cancels the one before it in the same window.
function startDownload(url) {
  const frame = Object.assign(document.createElement("iframe"), { src: url, hidden: true });
  document.body.append(frame);
  setTimeout(() => frame.remove(), DOWNLOAD_FRAME_LIFETIME_MS);
  announcer.textContent = "Download started";
}

function showResult({ page, isSuccess }, form, submittedAt) {
  const hasNewerInput = lastInputTimes.get(form?.id) > submittedAt;
  applyPage(page, form);
  if (form && (!isSuccess || form.hasAttribute("data-unsaved"))) {
    if (form.querySelector(".field")) lastInputTimes.set(form.id, performance.now());
  } else if (form && !hasNewerInput) {
    lastInputTimes.delete(form.id);
    form.reset();
    updateTablePicker();
  }
  document.getElementById("notice")?.closest("details")?.setAttribute("open", "");
  (form?.querySelector("[aria-invalid]") ?? document.getElementById("notice"))?.focus();
  showConfirmation();
  schedulePoll();
}

// Reports a submission that was not answered with a page. The refresh finds out whether the session is the cause.
async function showFailure(reason) {
  await refreshPage();
  const alerts = document.getElementById("alerts");
  if (!alerts.querySelector("[id^=session]:not([hidden])")) {
    const notice = Object.assign(document.createElement("p"), { id: "failure", className: "callout error" });
    notice.append(Object.assign(document.createElement("strong"), { textContent: "That did not go through. " }), reason);
    notice.toggleAttribute("data-result");
    alerts.append(notice);
  }
  alerts.focus({ preventScroll: true });
}

function showConfirmation() {
  const dialog = document.getElementById("confirmation");
  dialog?.removeAttribute("open");
  dialog?.showModal();
  dialog?.addEventListener("close", () => dialog.remove());
}

function enableControls(page) {
  for (const button of queryElements("[data-copy]", page)) button.hidden = !navigator.clipboard;
  for (const element of queryElements("[data-script-only]", page)) element.hidden = false;
  for (const button of queryElements("[data-detachable]", page)) button.removeAttribute("form");
}

// Hides the tables that do not match the filter, and counts the selected ones.
function updateTablePicker() {
  const filter = document.getElementById("table-filter");
  if (!filter) return;
  const text = filter.value.trim().toLowerCase();
  const rows = queryElements("#table-choices label");
  for (const row of rows) row.hidden = !row.textContent.toLowerCase().includes(text);
  const matchCount = rows.filter((row) => !row.hidden).length;
  const selectedCount = queryElements("#table-choices :checked").length;
  const summary = `${selectedCount} of ${rows.length} selected${text ? `, ${matchCount} shown` : ""}`;
  document.getElementById("table-count").textContent = summary;
}

document.addEventListener("input", ({ target }) => {
  if (target.form) lastInputTimes.set(target.form.id, performance.now());
  updateTablePicker();
});

document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-select]")) return;
  for (const checkbox of queryElements("#table-choices label:not([hidden]) input")) {
    checkbox.checked = target.dataset.select === "all";
  }
  target.dispatchEvent(new Event("input", { bubbles: true }));
});

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (submitter?.formMethod === "dialog") return;
  event.preventDefault();
  if (form.hasAttribute("aria-busy")) return;
  form.setAttribute("aria-busy", "true");
  submitter?.setAttribute("data-pending", "");
  const submittedAt = performance.now();
  const earlierResults = queryElements("[data-result]");
  const body = new URLSearchParams(new FormData(form));
  body.set("token", document.body.dataset.token);
  // The server never returns a secret, so a confirmation takes it from the form that it confirms.
  const targetFormId = form.dataset.confirms ?? form.id;
  for (const input of queryElements("[type=password]")) if (input.form.id === targetFormId) body.set(input.name, input.value);
  const path = (submitter?.getAttribute("formaction") ?? form.getAttribute("action")).split("?")[0];
  const response = await sendRequest(path + location.search, { method: "POST", body });
  form.removeAttribute("aria-busy");
  submitter?.removeAttribute("data-pending");
  form.closest("dialog")?.close();
  // A slow download does not remove the result of a form that was submitted after it.
  for (const result of response.page ? queryElements("[data-result]") : earlierResults) result.remove();
  if (response.page) {
    showResult(response, document.getElementById(targetFormId), submittedAt);
  } else if (response.link) {
    startDownload(response.link.url);
    await refreshPage();
  } else {
    await showFailure(response.reason ?? "Try again.");
  }
});

document.addEventListener("click", async (event) => {
  const control = event.target.closest("form button:not([type]), a[data-view], [data-copy]");
  if (!control) return;
  if (event.detail > 1) {
    // By the second click of a double click, the first may have been answered.
    event.preventDefault();
  } else if (control.hasAttribute("data-copy")) {
    await navigator.clipboard.writeText(control.parentElement.querySelector("pre").textContent);
    control.textContent = announcer.textContent = "Copied";
    setTimeout(() => (control.textContent = "Copy"), 2000);
  } else if (control.matches("a") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    const { pathname, search, hash } = control;
    history.pushState(null, "", pathname + search);
    await refreshPage();
    const anchor = document.getElementById(hash.slice(1));
    if (anchor?.getBoundingClientRect().top < 0) anchor.scrollIntoView();
    if (!control.isConnected) anchor?.focus({ preventScroll: true });
  }
});

addEventListener("popstate", () => refreshPage());
document.addEventListener("visibilitychange", () => document.hidden || refreshPage());

for (const form of queryElements("form[data-unsaved]")) lastInputTimes.set(form.id, 0);
enableControls(document);
updateTablePicker();
showConfirmation();
schedulePoll();
