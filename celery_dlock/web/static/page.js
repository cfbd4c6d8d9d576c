// Keeps the page up to date. The server renders it, and only what has changed is replaced here,
// so that focus, selection, scroll position and open sections stay as they are.
"use strict";

const INTERVAL = 2000;
const PATIENCE = 60000;
const TYPING = 250;
const [main, search, live, offline, said] = ["main", "q", "live", "offline", "said"].map((id) =>
  document.getElementById(id),
);
const switchedOn = live.querySelector("input");
let timer;
let latest;

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || name === "data-copied" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

// A child is matched by its id, or else by its place among the children of its kind.
function patchChildren(old, fresh) {
  const kindOf = (node) => node.id || node.nodeName;
  const isBlank = (node) => old === main && node.nodeType === Node.TEXT_NODE;
  const unused = [...old.childNodes];
  const wanted = [...fresh.childNodes].filter((node) => !isBlank(node)).map((node) => {
    const index = unused.findIndex((each) => kindOf(each) === kindOf(node));
    if (index < 0) return node;
    const [match] = unused.splice(index, 1);
    patch(match, node);
    return match;
  });
  unused.forEach((node) => node.remove());
  // A node that is moved loses the focus, so the others are moved around the one that has it.
  wanted.forEach((node, index) => {
    const hasFocus = node.parentNode === old && node.contains(document.activeElement);
    while (hasFocus && old.childNodes[index] !== node) old.append(old.childNodes[index]);
    if (old.childNodes[index] !== node) old.insertBefore(node, old.childNodes[index] ?? null);
  });
}

async function refresh() {
  clearTimeout(timer);
  const mine = (latest = {});
  let fresh = null;
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE) });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    fresh = page.querySelector("#offline + #main"); // A site's login page has none.
  } catch {
    // It is reported below.
  }
  if (mine !== latest) return;
  offline.hidden = Boolean(fresh);
  if (fresh) patchChildren(main, fresh);
  timer = setTimeout(tick, INTERVAL);
}

function tick() {
  if (switchedOn.checked && !document.hidden) refresh();
}

function find(delay) {
  clearTimeout(timer);
  latest = null;
  timer = setTimeout(() => {
    const query = search.value ? new URLSearchParams({ q: search.value }) : "";
    history.replaceState(null, "", `?${query}`);
    refresh();
  }, delay);
}

async function copy(button) {
  const code = button.parentElement.querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    said.textContent = "Copied";
    button.toggleAttribute("data-copied", true);
    setTimeout(() => {
      button.toggleAttribute("data-copied", false);
      said.textContent = "";
    }, 1500);
  } catch {
    // A browser keeps the clipboard from a page that came over plain HTTP from another host.
    getSelection().selectAllChildren(code);
    said.textContent = "The command is selected, for you to copy";
  }
}

search.addEventListener("input", () => find(TYPING));
search.form.addEventListener("submit", (event) => {
  event.preventDefault();
  find(0);
});
main.addEventListener("click", ({ target }) => target.matches("button") && copy(target));
switchedOn.addEventListener("change", tick);
document.addEventListener("visibilitychange", tick);
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === search || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  search.focus();
});
live.hidden = false;
timer = setTimeout(tick, INTERVAL);
