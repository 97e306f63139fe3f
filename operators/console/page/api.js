// The token is sent in a header and kept for this tab only, so no cookie can be ridden.

import { h, number, plain } from "./dom.js";
import { useState } from "./preact/hooks.js";

export const session = { user: null };
export const may = (role) => session.user.roles.includes(role);

export function money(sum) {
  if (sum == null) return "unknown";
  const digits = number(sum) < 1 ? 4 : 2;
  return number(sum).toLocaleString("en", { style: "currency", currency: session.user.currency, minimumFractionDigits: digits, maximumFractionDigits: digits });
}

// A number that JavaScript would write otherwise keeps its digits, on the page and on its way back.
export const parse = (text) =>
  JSON.parse(text, (_, value, raw) => (typeof value === "number" && raw.source !== String(value) ? JSON.rawJSON(raw.source) : value));

const UNREACHABLE = {
  GET: "The console's server cannot be reached. The page tries again by itself.",
  POST: "The console's server gave no answer, so this may or may not have been done. Look before you try again.",
};

async function send(method, path, body) {
  const headers = { "Content-Type": "application/json" };
  if (sessionStorage.token) headers.Authorization = `Bearer ${sessionStorage.token}`;
  let response, answer;
  try {
    response = await fetch(`api${path}`, { method, headers, body: JSON.stringify(body) });
    answer = parse(await response.text());
  } catch {
    throw new Error(response?.status === 500 ? "Something went wrong in the console's server. Its log has the details." : UNREACHABLE[method]);
  }
  if (response.ok) return answer;
  throw Object.assign(new Error(plain(answer.error)), { status: response.status });
}

export const get = (path, query = {}) => send("GET", `${path}?${new URLSearchParams(query)}`);
export const post = (path, body = {}) => send("POST", path, body);

let clearing;

export function say(text, isError) {
  const toast = document.querySelector(".toast");
  toast.textContent = text;
  toast.classList.toggle("bad", Boolean(isError));
  clearTimeout(clearing);
  clearing = setTimeout(() => (toast.textContent = ""), isError ? 15_000 : 5000);
}

// `act` returns what to tell the user. The page then shows what has changed.
function Button({ selector, text, role, act, disabled }) {
  const [isBusy, setBusy] = useState(false);
  async function onClick(event) {
    // The second click of a double click may land on something that the first one brought there.
    if (isBusy || event.detail > 1) return;
    setBusy(true);
    try {
      const result = await act();
      if (result) {
        say(result);
        dispatchEvent(new Event("changed"));
      }
    } catch (error) {
      say(error.message, true);
    }
    setBusy(false);
  }
  const allowed = may(role) ? { disabled } : { disabled: true, title: `This needs the role ${role}.` };
  return h(selector, { type: "button", onClick, "aria-busy": isBusy }, allowed, text);
}

export const button = (selector, text, role, act, disabled) => h(Button, { key: text, selector, text, role, act, disabled });
