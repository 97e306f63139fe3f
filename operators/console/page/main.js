import { get, session } from "./api.js";
import { contracts } from "./contracts.js";
import { costs } from "./costs.js";
import { deadLetter, deadLetters } from "./dead-letters.js";
import { field, form, h, notice } from "./dom.js";
import { inbox } from "./inbox.js";
import { overview } from "./overview.js";
import { render } from "./preact/preact.js";
import { privacy } from "./privacy.js";
import { replay, replays } from "./replays.js";
import { task } from "./task.js";
import { tasks } from "./tasks.js";

// By address: the title, the list, and the page of one item.
const PAGES = {
  "": ["Overview", overview],
  tasks: ["Tasks", tasks, task],
  inbox: ["Inbox", inbox],
  "dead-letters": ["Dead letters", deadLetters, deadLetter],
  replays: ["Replays", replays, replay],
  contracts: ["Contracts", contracts],
  costs: ["Costs", costs],
  privacy: ["Privacy", privacy],
};
const REFRESH_MS = 2000;
const PLACES_KEPT = 50;
const [main, trouble] = ["main", ".trouble"].map((selector) => document.querySelector(selector));
const focusable = () => [...main.querySelectorAll("a, button, summary, input, [tabindex]")];
const nameOf = (element) => `${element.closest("[id]")?.id} ${element.getAttribute("href") ?? element.name ?? element.tagName}`;

// One entry of the browser's history: what its page keeps, and where the reader was in it.
const places = new Map();
let place;
let drawing = 0;
let refresh;

function logIn(token) {
  if (token) sessionStorage.token = token;
  else sessionStorage.clear();
  location.reload(); // Nothing of the previous user's stays, not even a draft.
}

function login(isRefused) {
  return form("form.card.narrow", ({ token }) => logIn(token.trim()),
    h("h1", "Log in"),
    h("p.soft", "Use your token, or the link that the console printed when it started."),
    isRefused && notice("bad", "That token is not known here."),
    field("Token", h("input", { name: "token", type: "password", required: true, pattern: "[ -~]+" })),
    h("button.primary", "Log in"));
}

function drawFrame(section) {
  const links = Object.entries(PAGES).map(([path, [title]]) => h("a", { href: `#/${path}`, "aria-current": path === section ? "page" : null }, title));
  const way = sessionStorage.token && h("button", { onClick: () => logIn() }, "Log out");
  render(session.user && links, document.querySelector("nav"));
  render(session.user && h(".row", session.user.name, way), document.querySelector(".who"));
  document.querySelector("nav [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
}

function arrive() {
  if (location.hash.startsWith("#token=")) {
    const token = location.hash.slice("#token=".length);
    history.replaceState(null, "", "#/");
    return logIn(token);
  }
  if (place?.isShown) Object.assign(place, { scroll: scrollY, focus: nameOf(document.activeElement) });
  if (!history.state) history.replaceState(Math.random(), "");
  if (!places.has(history.state)) places.set(history.state, { key: history.state, kept: {} });
  if (places.size > PLACES_KEPT) places.delete(places.keys().next().value);
  place = Object.assign(places.get(history.state), { isShown: false });
  return draw();
}

function show(parts, title) {
  render(h(".stack", { key: place.key }, parts), main);
  if (place.isShown) return;
  place.isShown = true;
  document.title = `${title} · Stepline`;
  scrollTo(0, place.scroll ?? 0);
  const before = place.focus && focusable().find((element) => nameOf(element) === place.focus);
  (before || main.querySelector(".keys ~ .request, input[type=password]") || main.querySelector("input[type=search]") || main).focus({ preventScroll: true });
}

// A page returns its parts, and calls `live` if it is to be drawn again as things change.
async function draw() {
  const turn = ++drawing;
  clearTimeout(refresh);
  const [path, query] = location.hash.slice(2).split("?");
  const [section, id] = path.split("/");
  const [title, list, item] = Object.hasOwn(PAGES, section) ? PAGES[section] : PAGES[""];
  const given = { id: id?.replace(/[^\w:.-]|\.\./g, ""), query: Object.fromEntries(new URLSearchParams(query)), kept: place.kept };
  let isLive = false;
  let parts, failure;
  document.body.classList.toggle("loading", !place.isShown);
  try {
    if (!place.isShown) {
      const user = await get("/me"); // A proxy may have logged someone else in.
      if (session.user && session.user.name !== user.name) return location.reload();
      session.user = user;
      drawFrame(section);
    }
    parts = await (id && item ? item : list)({ ...given, live: () => (isLive = true) });
  } catch (error) {
    failure = error;
    isLive = !error.status || error.status === 503;
  }
  if (turn !== drawing) return;
  document.body.classList.remove("loading");
  const isStale = failure && isLive && place.isShown && !place.hasFailed;
  trouble.textContent = isStale ? `${failure.message} What you see may be out of date.` : "";
  if (failure?.status === 401) {
    session.user = null;
    drawFrame(section);
    show(login(sessionStorage.token), "Log in");
  } else if (!isStale) {
    place.hasFailed = Boolean(failure);
    show(failure ? [h("h1", title), notice("bad", failure.message)] : parts, title);
  }
  if (isLive) refresh = setTimeout(draw, REFRESH_MS);
}

history.scrollRestoration = "manual";
addEventListener("hashchange", arrive);
addEventListener("changed", draw);
addEventListener("reload", () => {
  place.kept = {};
  draw();
});
if (JSON.rawJSON) arrive();
else main.textContent = "This browser would round large numbers. The console needs one from mid-2025 or later.";
