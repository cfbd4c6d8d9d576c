// Keeps the page up to date. The server renders it, and only what has changed is replaced here,
// so that focus, selection, scroll position and open sections stay as they are.
"use strict";

const INTERVAL = 2000;
const PATIENCE = 60000;
const TYPING = 250;
const [main, search, live, alerts, said] = ["main", "q", "live", "alerts", "said"].map((id) =>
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

// Gives the new content, or else the id of the alert to show.
async function load() {
  try {
    // The page itself never redirects, so a redirect leads to the site's login.
    const options = { redirect: "manual", signal: AbortSignal.timeout(PATIENCE) };
    const reply = await fetch(location.href, options);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    const fresh = page.querySelector("#alerts + #main");
    if (!fresh) {
      const wantsLogin = reply.type === "opaqueredirect" || [200, 401, 403].includes(reply.status);
      return { alert: wantsLogin ? "login" : "offline" };
    }
    return reply.status === 503 && !main.querySelector("#problem") ? { alert: "away" } : { fresh };
  } catch {
    return { alert: "offline" };
  }
}

async function refresh() {
  clearTimeout(timer);
  const mine = (latest = {});
  const { fresh, alert } = await load();
  if (mine !== latest) return;
  for (const each of alerts.children) each.hidden = each.id !== alert;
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
    const query = new URLSearchParams(search.value ? { q: search.value } : {});
    const sort = new URLSearchParams(location.search).get("sort");
    if (sort) query.set("sort", sort);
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
switchedOn.addEventListener("change", () => {
  tick();
  sessionStorage.setItem("dlock-live", switchedOn.checked);
});
document.addEventListener("visibilitychange", tick);
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === search || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  search.focus();
});
live.hidden = false;
timer = setTimeout(tick, INTERVAL);
// Last, since a browser that blocks storage throws here.
switchedOn.checked = sessionStorage.getItem("dlock-live") !== "false";
