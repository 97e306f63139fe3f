import { button, get, may, money, post } from "./api.js";
import { badge, card, count, empty, facts, figure, h, json, labelled, link, notice, plain, table, taskLink, when, words } from "./dom.js";
import { planned, Planner } from "./planner.js";
import { taskTable } from "./tasks.js";

const PAGE = 25;
const tokens = (used) => count((used.input_tokens ?? 0) + (used.output_tokens ?? 0));

export async function replays() {
  const [found, agents] = await Promise.all([get("/replays"), may("operator") ? get("/agents") : []]);
  const rows = found.map((r) => [link(`/replays/${r.id}`, r.id), r.mode, r.for_version, badge(r.state), `${count(r.done)} of ${count(r.total)}`, r.by, when(r.started_at)]);
  return [
    h("h1", "Replays"),
    may("operator") && h(Planner, { agents }),
    rows.length ? card(table(["Replay", "Mode", "Version", "State", "Progress", "By", "Started"], rows)) : empty("No replays yet", "A shadow run tries today's prompt or model on past events, and calls no tool."),
  ];
}

export async function replay({ id, query, live }) {
  const start = Number(query.start ?? 0);
  const found = await get(`/replays/${id}`, { start, limit: PAGE });
  const { state, counts, usage } = found;
  if (state === "running") live();
  const before = Object.keys(found.versions_before);
  const isWithItself = before.length === 1 && before[0] === found.for_version;
  const listed = found.mode === "shadow" ? counts.changed : found.tasks.length === PAGE && found.done;
  const cancel = button("button", "Cancel replay", "operator", () => post(`/replays/${id}/cancel`).then(() => "Cancelled."));
  return [
    h(".row", h("h1", `${found.agent}: ${found.mode}`), badge(state), h("span.soft.grow", `by ${found.by}, `, when(found.started_at)), state === "running" && cancel),
    found.held_up.map((reason) => notice("warn", plain(reason))),
    found.cancelled_by && notice("warn", `Cancelled by ${found.cancelled_by}.`),
    isWithItself && notice("warn", "These tasks first ran on this same version, so it was compared with itself."),
    card(
      h("progress", { value: found.done, max: found.total, "aria-label": "Progress" }),
      facts({ "Version before": before.join(", "), "Version after": found.for_version }),
      h(".figures",
        figure("done", `${count(found.done)} / ${count(found.total)}`),
        Object.entries(counts).map(([name, number]) => figure(words(name), count(number))),
        Object.entries(usage ?? {}).map(([side, used]) => [figure(`tokens ${side}`, tokens(used)), figure(`cost ${side}`, money(used.cost))])),
      found.plan && h("details", h("summary", "The plan"), h(".stack", planned(found.plan)))),
    found.changes.map(change),
    found.tasks.length > 0 && card(h("h2", "Its tasks"), taskTable(found.tasks)),
    found.mode === "shadow" && state === "done" && !counts.changed && counts.unchanged > 0 && empty("Nothing changed", "Every task that was compared ended as it had, with the same calls."),
    h(".row", start > 0 && link(`/replays/${found.id}?start=${start - PAGE}`, "Previous"), start + PAGE < listed && link(`/replays/${found.id}?start=${start + PAGE}`, "Next")),
  ];
}

function change({ task_id: taskId, event_id: eventId, differs, before, after, unrecorded }) {
  const sides = (name) => h(".columns", labelled(`${name}, before`, json(before[name], "bad")), labelled(`${name}, after`, json(after[name], "good")));
  return card(
    h(".row", h("h2", taskLink(taskId, eventId)), differs.map((name) => badge("changed", name)), h("span.soft", `${tokens(before.usage ?? {})} → ${tokens(after.usage ?? {})} tokens`)),
    after.reason && differs.includes("status") && notice("warn", after.reason),
    differs.map(sides),
    unrecorded.length > 0 && labelled("Calls for which nothing was recorded", json(unrecorded)));
}
