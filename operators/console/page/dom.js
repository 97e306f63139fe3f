// What pages are made of. Preact keeps the elements across redraws, and parses no text as markup.

import { createElement } from "./preact/preact.js";

// `kind` is a component, or a tag with classes. Plain objects among the parts are its properties.
export function h(kind, ...parts) {
  const isProperties = (part) => part?.constructor === Object;
  const properties = Object.assign({}, ...parts.filter(isProperties));
  const children = parts.filter((part) => !isProperties(part));
  if (typeof kind !== "string") return createElement(kind, properties, ...children);
  const [tag, ...classes] = kind.split(".");
  return createElement(tag || "div", { class: classes.join(" ") || null, ...properties }, ...children);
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
export const card = (...parts) => h("section.card", ...parts);
export const heading = (tag, title, ...parts) => h(".row", h(`${tag}.grow`, title), parts);
export const empty = (title, hint) => h("section.card.empty", h("h2", title), h("p.soft", hint));
export const labelled = (title, ...parts) => h(".labelled", h("span", title), parts);
export const field = (title, control, kind = "") => h(`label.labelled.${kind}`, h("span", title), control);
export const address = (path, query) => `${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;
export const link = (path, text) => h("a", { href: `#${path}` }, text);
export const taskLink = (id, text) => link(`/tasks/${id}`, text ?? id);

export const number = (value) => Number(JSON.isRawJSON(value) ? value.rawJSON : value);
export const count = (value) => (value == null ? "–" : number(value).toLocaleString("en"));
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

// Workers word their reasons for the command line, whose commands and options are no help here.
export const plain = (text) =>
  text
    ?.replace(/ Expected: \{.*/s, "")
    .replace(/(; |(?<=\. ))[^.;]*`stepline [^`]*`[^.;(]*?(\.|$|(?= \())/g, "")
    .replace(/ \(give it with --data\)/, "")
    .replace(/\d{4}-\d\d-\d\dT[\d:.]+Z/g, localTime)
    .trim();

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

const localTime = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
export const when = (time) => time && h("time", { title: time }, localTime(time));

export function figure(label, value, path) {
  return h(path ? "a.figure" : ".figure", { href: path && `#${path}` }, h("b", value), h("span", label));
}

// On a phone each row is a block, in which a cell shows its column's title.
export function table(titles, rows, keys = []) {
  const row = (cells, n) => h("tr", { key: keys[n] }, cells.map((cell, at) => h("td", { "data-title": titles[at] }, h("", cell))));
  return h(".scroll", h("table", h("thead", h("tr", titles.map((title) => h("th", { scope: "col" }, title)))), h("tbody", rows.map(row))));
}

export function facts(named) {
  const known = Object.entries(named).filter(([, value]) => value);
  return h("dl", known.map(([name, value]) => [h("dt", name), h("dd", value)]));
}

export function choice(name, options, chosen, any, text = words) {
  const values = [...new Set([...options, chosen].filter(Boolean))];
  const option = (value, shown) => h("option", { value, defaultSelected: value === chosen }, shown);
  return h("select", { name }, any && option("", any), values.map((value) => option(value, text(value))));
}

export function form(selector, submit, ...parts) {
  const onSubmit = (event) => {
    event.preventDefault();
    submit(Object.fromEntries([...new FormData(event.target)].filter(([, value]) => value)));
  };
  return h(selector, { onSubmit }, ...parts);
}

export const reload = () => dispatchEvent(new Event("reload"));

export function searchForm(path, query, title, ...choices) {
  const submit = (fields) => {
    const wanted = `#${address(path, fields)}`;
    if (location.hash === wanted) reload();
    else location.hash = wanted;
  };
  const onChange = ({ target }) => target.matches("select") && target.form.requestSubmit();
  const input = h("input", { type: "search", name: "search", defaultValue: query.search ?? "" });
  return form("form.row", submit, { onChange, role: "search" }, field(title, input, "grow"), choices, h("button.primary", "Search"));
}

// `next` is the cursor after which the next page begins.
export function pager(path, query, summary, next) {
  return h(".row", h("span.soft.grow", summary),
    query.after && link(address(path, { ...query, after: "" }), "First page"),
    next && link(address(path, { ...query, after: next }), "Next page"));
}
