import { get, session } from "./api.js";
import { contracts } from "./contracts.js";
import { costs } from "./costs.js";
import { deadLetter, deadLetters } from "./dead-letters.js";
import { field, form, h, notice } from "./dom.js";
import { inbox } from "./inbox.js";
import { overview } from "./overview.js";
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
};
const REFRESH_MS = 2000;
const main = document.querySelector("main");
let drawing = 0;
let refresh;

function login(refused) {
  const submit = ({ token }) => {
    sessionStorage.token = token.trim();
    draw();
  };
  const input = h("input", { name: "token", type: "password", required: true, pattern: "[ -~]+" });
  return form("form.card.narrow", submit,
    h("h1", "Log in"),
    h("p.soft", "Use your token, or the link that the console printed when it started."),
    refused && notice("bad", "That token is not known here."),
    field("Token", input),
    h("button.primary", "Log in"));
}

function drawFrame(section) {
  const links = Object.entries(PAGES).map(([path, [title]]) =>
    h("a", { href: `#/${path}`, ariaCurrent: path === section ? "page" : null }, title));
  const logOut = () => {
    sessionStorage.clear();
    location.reload();
  };
  const way = sessionStorage.token && h("button", { onclick: logOut }, "Log out");
  document.querySelector("nav").replaceChildren(...links);
  document.querySelector(".who").replaceChildren(h(".row", session.user.name, way));
}

// A page returns its parts, and calls `live` if it is to be drawn again as things change.
async function draw(isRefresh = false) {
  const turn = ++drawing;
  clearTimeout(refresh);
  if (location.hash.startsWith("#token=")) {
    sessionStorage.token = location.hash.slice("#token=".length);
    history.replaceState(null, "", "#/");
  }
  const [path, query] = location.hash.slice(2).split("?");
  const [section, id] = path.split("/");
  const [title, list, item] = Object.hasOwn(PAGES, section) ? PAGES[section] : PAGES[""];
  const given = { id: id?.replace(/[^\w:.-]|\.\./g, ""), query: Object.fromEntries(new URLSearchParams(query)) };
  let isLive = false;
  let parts;
  try {
    session.user ??= await get("/me");
    if (!isRefresh) drawFrame(section);
    parts = await (id && item ? item : list)({ ...given, live: () => (isLive = true) });
  } catch (error) {
    isLive = !error.status || error.status === 503;
    parts = error.status === 401 ? login(sessionStorage.token) : notice("bad", error.message);
  }
  if (turn !== drawing) return;
  const next = h("", parts);
  if (!isRefresh) {
    document.title = `${title} · Stepline`;
    main.replaceChildren(...next.childNodes);
    (main.querySelector("input[type=password], input[type=search]") ?? main).focus({ preventScroll: true });
  } else if (next.textContent !== main.textContent && !isInUse()) {
    const focused = [...main.querySelectorAll("a, button, summary")].indexOf(document.activeElement);
    main.replaceChildren(...next.childNodes);
    main.querySelectorAll("a, button, summary")[focused]?.focus({ preventScroll: true });
  }
  if (isLive) refresh = setTimeout(() => draw(true), REFRESH_MS);
}

const isInUse = () =>
  main.querySelector("details[open], input:focus, select:focus, textarea:focus") || !getSelection().isCollapsed;

addEventListener("hashchange", () => draw());
addEventListener("changed", () => draw());
draw();
