import { get } from "./api.js";
import { badge, card, choice, empty, field, h, link, pager, plain, searchForm, table, taskLink, when } from "./dom.js";

const PAGE = 50;
const STATUSES = ["running", "stalled", "waiting", "queued", "ready", "completed", "insufficient_information", "failed", "cancelled"];
const FATES = {
  not_read_yet: "It is on Kafka, and no worker has started it yet.",
  filtered: "The agent's filter passes it over.",
  bad: "It cannot run.",
  erased: "Its subject has been erased, so it does not run.",
  forgotten: "It is so old that its task has been forgotten, or it came before the agent's start.",
};

export function taskTable(found) {
  const rows = found.map((task) => [
    taskLink(task.task_id, task.event_id || task.task_id),
    task.key, task.agent, badge(task.status), plain(task.why) ?? task.step, when(task.updated_at),
  ]);
  return table(["Event", "Key", "Agent", "Status", "Why, or last step", "Updated"], rows, found.map((task) => task.task_id));
}

export async function tasks({ query, kept }) {
  const agents = await get("/agent-names");
  const isKnown = !query.agent || agents.includes(query.agent);
  // The same rows after Back, so that the reader's place means the same.
  const found = (kept.found ??= isKnown ? await get("/tasks", { ...query, limit: PAGE + 1 }) : []);
  const search = query.search?.trim();
  const events = search && !found.length && isKnown && !query.status ? await get("/events", { search }) : [];
  const hint = !isKnown ? `No agent is called “${query.agent}”. Choose one from the list.`
    : search ? "The whole ID or key must match. No such event is among the newest on Kafka either."
    : "Tasks appear here as workers take events. Older ones are found by searching.";
  return [
    h("h1", "Tasks"),
    searchForm("/tasks", query, "Task ID, event ID, key or trace ID",
      field("Agent", choice("agent", agents, query.agent, "any", String)),
      field("Status", choice("status", STATUSES, query.status, "any"))),
    found.length > 0 && card(taskTable(found.slice(0, PAGE))),
    events.length > 0 && card(h("h2", "Events without a task"), table(["Where", "Key", "Agent", "Why", "Published"], events.map(event))),
    !found.length && !events.length && empty("No tasks found", hint),
    pager("/tasks", query, "", found.length > PAGE && found[PAGE - 1].cursor),
  ];
}

function event({ position, key, agent, fate, reason, letter, at }) {
  const why = letter ? [link(`/dead-letters/${letter}`, "It is a dead letter."), " ", reason] : [FATES[fate], " ", reason, fate === "not_read_yet" && link("/", "See what holds the agent up.")];
  return [Object.values(position).join(":"), key, agent, why, when(at)];
}
