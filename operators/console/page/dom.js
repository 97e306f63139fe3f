// Everything on a page is built here from text nodes. No string is ever parsed as markup.

export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes.filter(Boolean));
  for (const part of parts.flat(Infinity)) {
    if (part?.constructor === Object) Object.assign(node, part);
    else if (part || part === 0) node.append(part);
  }
  return node;
}

const TONES = {
  good: ["completed", "done", "working", "unchanged"],
  warn: ["waiting", "queued", "insufficient_information", "cancelled", "paused", "held_up", "changed"],
  bad: ["failed", "stalled", "unknown_write"],
  busy: ["running", "ready", "approval"],
};

export const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "";
export const words = (name) => name.replaceAll("_", " ");
export const badge = (word, text) => h(`span.badge.${toneOf(word)}`, text ?? words(word));
export const notice = (tone, ...parts) => h(`p.notice.${tone}`, parts);
export const card = (...parts) => h("section.card", parts);
export const heading = (tag, title, ...parts) => h(".row", h(`${tag}.grow`, title), parts);
export const empty = (title, hint) => h("section.card.empty", h("h2", title), h("p.soft", hint));
export const labelled = (title, ...parts) => h(".labelled", h("span", title), parts);
export const field = (title, control) => h("label.labelled", h("span", title), control);
export const link = (path, text) => h("a", { href: `#${path}` }, text);
export const taskLink = (id, text) => link(`/tasks/${id}`, text ?? id);
export const count = (number) => (number == null ? "–" : Number(number).toLocaleString("en"));
export const money = (sum) => (sum == null ? "unknown" : sum.toFixed(sum < 1 ? 4 : 2));

// Characters that hide text or reverse it are spelt out, so that what is read is what is sent.
export const spelt = (text) =>
  text.replace(/[\p{Cf}\u007f-\u009f\u2028\u2029]/gu, (char) =>
    char.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join(""));

export const jsonText = (value, indent) => spelt(JSON.stringify(value ?? null, null, indent));
export const json = (value, tone = "") => h(`pre.${tone}`, { tabIndex: 0 }, jsonText(value, 2));

export function duration(ms) {
  const units = [[86_400_000, "d"], [3_600_000, "h"], [60_000, "min"], [1000, "s"]];
  const [size, unit] = units.find(([least]) => ms >= least) ?? [1, "ms"];
  return `${+(ms / size).toFixed(unit === "s" ? 1 : 0)} ${unit}`;
}

export function when(time) {
  const style = { dateStyle: "medium", timeStyle: "medium" };
  return time && h("time", { title: time }, new Date(time).toLocaleString(undefined, style));
}

export function figure(label, value, path) {
  return h(path ? "a.figure" : ".figure", path && { href: `#${path}` }, h("b", value), h("span", label));
}

export function table(titles, rows) {
  const head = h("thead", h("tr", titles.map((title) => h("th", { scope: "col" }, title))));
  const body = h("tbody", rows.map((cells) => h("tr", cells.map((cell) => h("td", cell)))));
  return h(".scroll", h("table", head, body));
}

export function facts(named) {
  const known = Object.entries(named).filter(([, value]) => value);
  return h("dl", known.map(([name, value]) => [h("dt", name), h("dd", value)]));
}

export function choice(name, options, chosen, any) {
  const option = (value, text) => h("option", { value, selected: value === chosen }, text);
  return h("select", { name }, any && option("", any), options.map((value) => option(value, words(value))));
}

export function form(selector, submit, ...parts) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit(Object.fromEntries([...new FormData(event.target)].filter(([, value]) => value)));
  };
  return h(selector, { onsubmit }, parts);
}
