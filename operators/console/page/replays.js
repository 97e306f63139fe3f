import { button, get, may, post, say } from "./api.js";
import { badge, card, choice, count, empty, field, figure, form, h, json, labelled, link, money, notice, table, taskLink, when, words } from "./dom.js";

const PAGE = 25;
const tokens = (used) => count((used.input_tokens ?? 0) + (used.output_tokens ?? 0));

export async function replays() {
  const [found, agents] = await Promise.all([get("/replays"), may("operator") ? get("/agents") : []]);
  const rows = found.map((r) => [link(`/replays/${r.id}`, r.id), r.mode, badge(r.state), `${count(r.done)} of ${count(r.total)}`, r.by, when(r.started_at)]);
  return [
    h("h1", "Replays"),
    may("operator") && planner(agents.map(({ agent }) => agent)),
    rows.length ? card(table(["Replay", "Mode", "State", "Progress", "By", "Started"], rows)) : empty("No replays yet", "A shadow run tries today's prompt or model on past events, and calls no tool."),
  ];
}

function planner(agents) {
  const result = h(".stack");
  async function submit(selection) {
    result.replaceChildren(h("p.soft", "Reading the range…"));
    try {
      const { plan } = await post("/replays", { selection, only_plan: true });
      const start = button("button.primary", "Start", "operator", async () => {
        const { id } = await post("/replays", { selection });
        if (id) location.hash = `/replays/${id}`;
        return id ? "The workers are running it." : "Done.";
      });
      result.replaceChildren(h(".stack", planned(plan), (plan.to_run > 0 || plan.rebuilds_redis) && h(".row", start)));
    } catch (error) {
      result.replaceChildren();
      say(error.message, true);
    }
  }
  const text = (name, value, placeholder) => h("input", { name, value, placeholder, size: 10 });
  return card(h("h2", "Plan a replay"),
    form("form.row", submit, { oninput: () => result.replaceChildren() },
      field("Agent", choice("agent", agents)),
      field("Mode", choice("mode", ["shadow", "recover", "rerun"])),
      field("From", text("from", "1d", "earliest")),
      field("To", text("to", "", "latest")),
      field("Key", text("key", "", "any")),
      field("Status", choice("status", ["completed", "insufficient_information", "failed", "cancelled"], "", "any")),
      h("button", "Show plan")),
    result);
}

function planned(plan) {
  return [
    plan.rebuilds_redis && notice("bad", "Redis has lost data, and is first rebuilt from the agent's topics."),
    plan.warnings.map((warning) => notice("warn", warning)),
    plan.events.length > 0 && table(["Events", "Kind", "What happens"], plan.events.map((e) => [count(e.count), words(e.kind), e.fate])),
    h("p", plan.to_run ? `${count(plan.to_run)} tasks, about ${count(plan.estimated_tokens)} tokens, cost ${money(plan.estimated_cost)}. ${plan.writes}` : "No event needs to run."),
  ];
}

export async function replay({ id, query, live }) {
  const start = Number(query.start ?? 0);
  const found = await get(`/replays/${id}`, { start, limit: PAGE });
  const { state, counts, usage } = found;
  if (state === "running") live();
  const cancel = button("button", "Cancel replay", "operator", () => post(`/replays/${id}/cancel`).then(() => "Cancelled."));
  return [
    h(".row", h("h1", `${found.agent}: ${found.mode}`), badge(state), h("span.soft.grow", `by ${found.by}, `, when(found.started_at)), state === "running" && cancel),
    card(
      h("progress", { value: found.done, max: found.total, ariaLabel: "Progress" }),
      h(".figures",
        figure("done", `${count(found.done)} / ${count(found.total)}`),
        Object.entries(counts).map(([name, number]) => figure(words(name), count(number))),
        Object.entries(usage ?? {}).map(([side, used]) => [figure(`tokens ${side}`, tokens(used)), figure(`cost ${side}`, money(used.cost))])),
      found.plan && h("details", h("summary", "The plan"), h(".stack", planned(found.plan)))),
    found.changes.map(change),
    found.mode === "shadow" && state === "done" && !counts.changed && empty("Nothing changed", "Every task that was compared ended as it had, with the same calls."),
    h(".row", start > 0 && link(`/replays/${found.id}?start=${start - PAGE}`, "Previous"), start + PAGE < counts.changed && link(`/replays/${found.id}?start=${start + PAGE}`, "Next")),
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
