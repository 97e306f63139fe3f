import { button, get, post } from "./api.js";
import { address, badge, card, count, counted, facts, h, json, labelled, link, notice, plain, table, taskLink, toneOf, when } from "./dom.js";
import { decided, follow, nameOf, requestCard } from "./request.js";
import { timeline, title } from "./timeline.js";

const RETRIABLE = ["failed", "cancelled", "insufficient_information"];
const UNFINISHED = ["queued", "ready", "running", "stalled", "waiting"];
const MOST_CHILDREN = 100;
const HIDDEN = ["elapsed", "published", "note"];

export async function task({ id, kept, live }) {
  const found = await get(`/tasks/${id}`);
  const { status, usage, outcome } = found;
  const hasLists = found.journal.some(({ kind, value }) => kind === "fit" || (kind === "failure" && value.incident));
  const diagnosis = hasLists && (await get(`/tasks/${id}/diagnosis`));
  if (UNFINISHED.includes(status)) live();
  const items = (kept.items ??= new Map());
  for (const asked of found.requests) if (!items.has(nameOf(asked))) items.set(nameOf(asked), { asked });
  await follow([...items.values()]);
  const steps = found.journal.filter((entry) => !HIDDEN.includes(entry.kind));
  return [
    h(".row", h("h1", found.event_id || "Task"), badge(status), h("span.grow"), actions(found)),
    // These come before the banners, which come and go.
    [...items.values()].map(requestCard),
    banners(found, steps),
    h(".columns",
      card(facts({
        Agent: found.agent,
        Key: found.key && link(address("/tasks", { search: found.key }), found.key),
        Task: h("code", found.task_id),
        Parent: found.parent_task_id && taskLink(found.parent_task_id),
        Joined: found.joined_task_id && taskLink(found.joined_task_id),
        Trace: found.trace_id && h("code", found.trace_id),
        Began: when(found.created_at),
        Owner: found.owner,
        Generation: found.generation > 1 && found.generation,
        Takeovers: found.takeovers,
        Tokens: usage.model_calls && `${count(usage.input_tokens ?? 0)} in, ${count(usage.output_tokens ?? 0)} out`,
      })),
      outcome?.output != null && card(labelled("Output", typeof outcome.output === "string" ? h("p", outcome.output) : json(outcome.output)))),
    found.children.length > 0 && children(found.children),
    diagnosis && records(diagnosis),
    card(h("h2", "Timeline"), steps.length ? timeline(steps, id) : h("p.soft", "It has no journal: it was skipped, or retention has deleted it.")),
  ];
}

function banners({ status, why, held_up: holds, cancellation, decisions, requests, outcome }, steps) {
  const sinceItBegan = steps.slice(steps.findLastIndex(({ kind }) => kind === "retry" || kind === "replay") + 1);
  const trouble = sinceItBegan.findLast((entry) => entry.kind === "failure");
  const doubts = outcome?.unknown_writes ?? [];
  const isExplained = requests.length > 0 || cancellation || (status === "ready" && holds.length > 0);
  return [
    doubts.length > 0 && notice("bad", `${counted(doubts.length, "write")} of this task may or may not have happened: ${doubts.join(", ")}. Look in the other system. Retry brings the question back.`),
    holds.map((reason) => notice("warn", reason)),
    cancellation && notice("warn", `${cancellation.by} has asked to cancel it${cancellation.reason ? `: ${cancellation.reason}.` : "."} A worker has yet to do that.`),
    decisions.map((decision) => notice("busy", `${decided(decision)} A worker has yet to act on it.`)),
    why && !isExplained && notice(toneOf(status), plain(why)),
    trouble && trouble.value.reason !== why && notice("warn", `${title(trouble)}: ${plain(trouble.value.reason)}`),
  ];
}

function actions({ task_id: id, status, requests, cancellation }) {
  if (RETRIABLE.includes(status)) return button("button.primary", "Retry", "operator", () => post(`/tasks/${id}/retry`).then(() => "It goes on from the step that ended it."));
  const doubt = requests.some(({ kind }) => kind === "unknown_write") ? "One of its writes may or may not have happened, and that will stay unknown. " : "";
  return UNFINISHED.includes(status) && button("button", "Cancel task", "operator", async () => {
    const reason = prompt(`${doubt}Cancel this task? Say why:`);
    return reason !== null && post(`/tasks/${id}/cancel`, { reason }).then(() => "A worker will cancel it.");
  }, Boolean(cancellation));
}

// Those that have not completed come first.
function children(all) {
  const shown = all.toSorted((one, other) => (one.status === "completed") - (other.status === "completed")).slice(0, MOST_CHILDREN);
  const rows = shown.map((child) => [taskLink(child.task_id), child.agent, badge(child.status ?? "not started"), plain(child.why)]);
  return card(h("h2", "Children"), table(["Task", "Agent", "Status", "Why"], rows, shown.map((child) => child.task_id)),
    all.length > shown.length && h("p.soft", `${shown.length} of ${count(all.length)}.`));
}

function records({ lists, lost }) {
  const rows = lists.map((list) => [list.source, list.at_source, list.after_contract, list.in_requests, list.in_answer, list.choices.join(", then ")]);
  return card(h("h2", "Records at each hop"),
    lost && notice("bad", `Lost at the hop “${lost.hop}”. ${plain(lost.advice)}`),
    rows.length > 0 && table(["List", "At the source", "After the contract", "In requests", "In the answer", "Shown as"], rows));
}
