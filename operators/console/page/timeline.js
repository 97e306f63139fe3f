// A task's journal, with a bar for the time that each step took.

import { count, duration, h, json, jsonText, labelled, plain, toneOf, words } from "./dom.js";
import { decided } from "./request.js";

const MOST_STEPS = 500;

export function title({ path, kind, value }) {
  const own = kind === "step" ? {} : value ?? {};
  const round = path.match(/^turn(\d+)/)?.[1] ?? own.round;
  const name = own.model ?? (["tool", "failure"].includes(kind) ? own.tool : kind === "step" ? path : words(kind));
  return round ? `Round ${round}, ${name ?? path}` : name ?? path;
}

function result({ cached, confirmed_by: confirmedBy, done_by: doneBy, data }, task) {
  if (doneBy) return `Nothing was sent: ${doneBy === task ? "this" : "another"} task had made this write. Its result: ${jsonText(data)}`;
  return `${cached ? "Cached" : confirmedBy ? `Confirmed by ${confirmedBy}` : "Reply accepted"}: ${jsonText(data)}`;
}

// By kind: the tone, and what happened.
const TOLD = {
  event: (v) => ["busy", v.record.value],
  model: (v) => (v.cause ? ["warn", v.reason] : ["busy", v.calls.length ? `Calls ${v.calls.map((call) => call.name).join(", ")}` : v.text]),
  tool: (v, task) => [v.done_by ? "warn" : "good", result(v, task)],
  failure: (v) => ["bad", v.cause === "rejected" ? `Nothing was sent. ${v.reason}` : plain(v.reason)],
  attempt: (v) => ["warn", plain(v.reason)],
  doubt: (v) => ["warn", `The result is unknown: ${v.reason}`],
  takeover: (v) => ["warn", `Its worker had stopped. ${v} goes on.`],
  intent: (v) => ["", `About to send ${jsonText(v.arguments)}`],
  request: (v) => ["warn", `Asks a person. ${v.reason}`],
  answer: (v) => [v?.approved || v?.happened ? "good" : "warn", decided(v)],
  timer: (v) => ["", `Until ${new Date(v.until).toLocaleString()}`],
  page: (v) => ["", v.ids ? `${v.ids.length} records` : jsonText(v.data)],
  fit: (v) => ["", `${v.count} of ${v.list} go as ${v.as}`],
  joined: (v) => ["busy", v.events.length ? v.events.map((event) => event.record.value).join(" ") : "No further event came."],
  delegated: (v) => ["busy", `Starts a child task of ${v.agent} with ${jsonText(v.data)}`],
  returned: (v) => [toneOf(v.status), `The child is ${words(v.status)}.`],
  retry: (v) => ["busy", `Retried by ${v.by}`],
  replay: (v) => ["busy", `Replay ${v.id}`],
  outcome: (v) => [toneOf(v.status), words(v.status)],
};

export function timeline(entries, task) {
  const ends = new Map(entries.map(({ path, at }) => [path, Date.parse(at)]));
  const steps = entries.map((entry, number) => {
    const end = Date.parse(entry.at);
    // An answer took as long as its question waited, a child since it began, and a sleep as long as its timer.
    const waitedSince = ends.get(["answer", "returned"].includes(entry.kind) ? entry.path.replace(/\/\w+$/, "") : `${entry.path}/timer`);
    return { entry, number, end, start: Math.min(waitedSince ?? end, end - (entry.duration_ms ?? 0)) };
  });
  const began = steps[0].end;
  const whole = Math.max(steps.at(-1).end - began, 1);
  return [
    steps.length > MOST_STEPS && h("p.soft", `The last ${MOST_STEPS} of ${count(steps.length)} entries.`),
    h("ol.timeline", steps.slice(-MOST_STEPS).map((own) => step(own, began, whole, task))),
  ];
}

function step({ entry, number, start, end }, began, whole, task) {
  const { usage, value } = entry;
  const [tone, told] = TOLD[entry.kind]?.(value, task) ?? ["", value?.reason ?? jsonText(value)];
  const text = typeof told === "string" ? told : jsonText(told);
  const tokens = usage?.model_calls > 0 && `${count(usage.input_tokens ?? 0)} → ${count(usage.output_tokens ?? 0)} tokens`;
  const measures = [end > start && duration(end - start), tokens, usage?.lost_calls > 0 && "an earlier call was lost"];
  const share = (ms) => `${(100 * Math.max(ms, 0)) / whole}%`;
  return h(`li.${tone}`, { key: number }, h("details",
    h("summary",
      h("span.soft", { title: entry.at }, `+${duration(Math.max(start - began, 0))}`),
      h("b", title(entry)),
      h("span.what", text.length > 180 ? `${text.slice(0, 180)}…` : text),
      h("span.soft", h("span.bar", h("i", { style: { left: share(start - began), width: share(end - start) } })), measures.filter(Boolean).join(" · "))),
    h(".columns", labelled(`Journal: ${entry.path}`, json(value)), entry.shown && labelled("What the model was shown", json(entry.shown)))));
}
