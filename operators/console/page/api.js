// The token is sent in a header and kept for this tab only, so no cookie can be ridden.

import { h } from "./dom.js";

export const session = { user: null };
export const may = (role) => session.user.roles.includes(role);

// In what events and tools said, a number keeps its digits, where the browser can do that.
const MEASURES = /^(cost|cost_of_priced|estimated_cost|rate)$/;
const parse = (text) =>
  JSON.parse(text, (name, value, raw) =>
    typeof value === "number" && raw && raw.source !== String(value) && !MEASURES.test(name)
      ? JSON.rawJSON(raw.source)
      : value);

async function send(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (sessionStorage.token) headers.Authorization = `Bearer ${sessionStorage.token}`;
  const response = await fetch(`api${path}`, { ...options, headers });
  const text = await response.text();
  if (response.ok) return parse(text);
  const message = text.startsWith("{") ? JSON.parse(text).error : response.statusText;
  throw Object.assign(new Error(message), { status: response.status });
}

export const get = (path, query = {}) => send(`${path}?${new URLSearchParams(query)}`);

// `typed` holds JSON as a person typed it, which goes to the server digit for digit.
export function post(path, body = {}, typed = {}) {
  const fields = Object.entries(body).map(([name, value]) => [name, JSON.stringify(value)]);
  Object.values(typed).forEach((text) => JSON.parse(text));
  const text = [...fields, ...Object.entries(typed)].map(([name, value]) => `"${name}":${value}`);
  return send(path, { method: "POST", body: `{${text}}` });
}

let clearing;

export function say(text, isError) {
  const toast = document.querySelector(".toast");
  toast.textContent = text;
  toast.classList.toggle("bad", Boolean(isError));
  clearTimeout(clearing);
  clearing = setTimeout(() => (toast.textContent = ""), isError ? 15_000 : 5000);
}

// `act` returns what to tell the user. The page is then drawn again.
export function button(selector, text, role, act) {
  async function onclick({ currentTarget }) {
    currentTarget.disabled = true;
    try {
      const result = await act();
      if (result) {
        say(result);
        dispatchEvent(new Event("changed"));
      }
    } catch (error) {
      say(error.message, true);
    }
    currentTarget.disabled = false;
  }
  const allowed = may(role) ? {} : { disabled: true, title: `This needs the role ${role}.` };
  return h(selector, { type: "button", onclick }, allowed, text);
}
