import { button, get, post } from "./api.js";
import { badge, card, count, duration, facts, h, json, jsonText, labelled, link, notice, table, toneOf, when, words } from "./dom.js";

const RETRIABLE = ["failed", "cancelled", "insufficient_information"];
const UNFINISHED = ["queued", "ready", "running", "stalled", "waiting"];
const HIDDEN = ["elapsed", "published", "note"];
const MOST_STEPS = 500;

export async function task({ id, live }) {
  const found = await get(`/tasks/${id}`);
  const { status, usage, outcome } = found;
  const hasLists = found.journal.some(({ kind, value }) => kind === "fit" || (kind === "failure" && value.incident));
  const diagnosis = hasLists && (await get(`/tasks/${id}/diagnosis`));
  if (UNFINISHED.includes(status)) live();
  const steps = found.journal.filter((entry) => !HIDDEN.includes(entry.kind));
  const began = Date.parse(steps[0]?.at);
  const trouble = steps.findLast((entry) => entry.kind === "failure");
  return [
    h(".row", h("h1", found.event_id || "Task"), badge(status), h("span.grow"), actions(id, status)),
    found.why && notice(toneOf(status), found.why, found.requests.length > 0 && [" ", link("/inbox", "Decide in the inbox")]),
    trouble && trouble.value.reason !== found.why && notice("warn", `${title(trouble)}: ${trouble.value.reason}`),
    h(".columns",
      card(facts({
        Agent: found.agent,
        Key: found.key && link(`/tasks?${new URLSearchParams({ search: found.key })}`, found.key),
        Task: h("code", found.task_id),
        Trace: found.trace_id && h("code", found.trace_id),
        Began: when(found.created_at),
        Owner: found.owner,
        Generation: found.generation > 1 && found.generation,
        Takeovers: found.takeovers,
        Tokens: usage.model_calls && `${count(usage.input_tokens ?? 0)} in, ${count(usage.output_tokens ?? 0)} out`,
      })),
      outcome?.output != null && card(labelled("Output", typeof outcome.output === "string" ? h("p", outcome.output) : json(outcome.output)))),
    diagnosis && records(diagnosis),
    card(h("h2", "Timeline"),
      steps.length > MOST_STEPS && h("p.soft", `The last ${MOST_STEPS} of ${count(steps.length)} entries.`),
      steps.length ? h("ol.timeline", steps.slice(-MOST_STEPS).map((entry) => step(entry, began))) : h("p.soft", "It has no journal: it was skipped, or retention has deleted it.")),
  ];
}

function actions(id, status) {
  if (RETRIABLE.includes(status)) return button("button.primary", "Retry", "operator", () => post(`/tasks/${id}/retry`).then(() => "It goes on from the step that ended it."));
  return UNFINISHED.includes(status) && button("button", "Cancel task", "operator", async () => {
    const reason = prompt("Cancel this task? Say why:");
    return reason !== null && post(`/tasks/${id}/cancel`, { reason }).then(() => "A worker will cancel it.");
  });
}

function records({ lists, lost }) {
  const rows = lists.map((list) => [list.source, list.at_source, list.after_contract, list.in_requests, list.in_answer, list.choices.join(", then ")]);
  return card(h("h2", "Records at each hop"),
    lost && notice("bad", `Lost at the hop “${lost.hop}”. ${lost.advice}`),
    rows.length > 0 && table(["List", "At the source", "After the contract", "In requests", "In the answer", "Shown as"], rows));
}

function title({ path, kind, value }) {
  const own = kind === "step" ? {} : value ?? {};
  const round = path.match(/^turn(\d+)/)?.[1] ?? own.round;
  const name = own.model ? "model" : ["tool", "failure"].includes(kind) ? own.tool : kind === "step" ? path : words(kind);
  return round ? `Round ${round}, ${name ?? path}` : name ?? path;
}

// By kind: the tone, and what happened.
const TOLD = {
  event: (v) => ["busy", v.record.value],
  model: (v) => (v.cause ? ["warn", v.reason] : ["busy", v.calls.length ? `Calls ${v.calls.map((call) => call.name).join(", ")}` : v.text]),
  tool: (v) => ["good", `${v.cached ? "Cached" : v.confirmed_by ? `Confirmed by ${v.confirmed_by}` : "Reply accepted"}: ${jsonText(v.data)}`],
  failure: (v) => ["bad", v.reason],
  attempt: (v) => ["warn", v.reason],
  doubt: (v) => ["warn", `The result is unknown: ${v.reason}`],
  takeover: (v) => ["warn", `Its worker had stopped. ${v} goes on.`],
  intent: (v) => ["", `About to send ${jsonText(v.arguments)}`],
  request: (v) => ["warn", `Asks a person. ${v.reason}`],
  answer: (v) => ["good", v ? `${v.by}: ${"happened" in v ? (v.happened ? "it happened" : "it did not happen") : v.approved ? "approved" : "rejected"}` : "Nobody answered in time."],
  timer: (v) => ["", `Until ${new Date(v.until).toLocaleString()}`],
  page: (v) => ["", v.ids ? `${v.ids.length} records` : jsonText(v.data)],
  fit: (v) => ["", `${v.count} of ${v.list} go as ${v.as}`],
  retry: (v) => ["busy", `Retried by ${v.by}`],
  replay: (v) => ["busy", `Replay ${v.id}`],
  outcome: (v) => [toneOf(v.status), words(v.status)],
};

function step(entry, began) {
  const { usage, value } = entry;
  const [tone, told] = TOLD[entry.kind]?.(value) ?? ["", value?.reason ?? jsonText(value)];
  const text = typeof told === "string" ? told : jsonText(told);
  const tokens = usage?.model_calls && `${count(usage.input_tokens ?? 0)} → ${count(usage.output_tokens ?? 0)} tokens`;
  const measures = [tokens, usage?.lost_calls && "an earlier call was lost", entry.duration_ms && duration(entry.duration_ms)];
  return h(`li.${tone}`, h("details",
    h("summary",
      h("span.soft", { title: entry.at }, `+${duration(Math.max(Date.parse(entry.at) - began, 0))}`),
      h("b", title(entry)),
      h("span.what", text.length > 180 ? `${text.slice(0, 180)}…` : text),
      h("span.soft", measures.filter(Boolean).join(" · "))),
    h(".columns", labelled(`Journal: ${entry.path}`, json(value)), entry.shown && labelled("What the model was shown", json(entry.shown)))));
}
