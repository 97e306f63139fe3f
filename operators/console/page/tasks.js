import { get } from "./api.js";
import { badge, card, choice, empty, field, form, h, table, taskLink, when } from "./dom.js";

const STATUSES = ["running", "stalled", "waiting", "queued", "ready", "completed", "insufficient_information", "failed", "cancelled"];

export async function tasks({ query }) {
  const found = await get("/tasks", query);
  const submit = (fields) => {
    location.hash = `/tasks?${new URLSearchParams(fields)}`;
    dispatchEvent(new Event("changed"));
  };
  const search = field("Task ID, event ID, key or trace ID", h("input", { type: "search", name: "search", value: query.search ?? "" }));
  search.classList.add("grow");
  const rows = found.map((task) => [
    taskLink(task.task_id, task.event_id || task.task_id),
    task.key, task.agent, badge(task.status), task.why ?? task.step, when(task.updated_at),
  ]);
  const hint = query.search
    ? "The whole ID or key must match. An event has no task while it is still on Kafka, or if it was filtered or is a dead letter."
    : "Tasks appear here as workers take events. Older ones are found by searching.";
  return [
    h("h1", "Tasks"),
    form("form.row", submit, search,
      field("Agent", h("input", { name: "agent", value: query.agent ?? "", size: 12 })),
      field("Status", choice("status", STATUSES, query.status, "any")),
      h("button.primary", "Search")),
    rows.length ? card(table(["Event", "Key", "Agent", "Status", "Why, or last step", "Updated"], rows)) : empty("No tasks found", hint),
    rows.length === 50 && h("p.soft", "These are the first 50. Search or filter to find others."),
  ];
}
