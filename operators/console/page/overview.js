import { button, get, post } from "./api.js";
import { badge, card, count, duration, empty, figure, h, notice, number, plain } from "./dom.js";

export async function overview({ live }) {
  live();
  const agents = await get("/agents");
  const none = empty("No agent has run here yet", "Start a worker with “stepline run APP”, and it appears here.");
  return [h("h1", "Overview"), agents.length ? agents.map(agentCard) : none];
}

function agentCard(agent) {
  const { agent: name, workers } = agent;
  const tasks = (status) => `/tasks?${new URLSearchParams({ agent: name, status })}`;
  const state = agent.paused_by ? "paused" : agent.held_up.length ? "held_up" : "working";
  return card({ key: name },
    h(".row", h("h2", name), badge(state), h("span.soft.grow", `reads ${agent.topics.join(", ")}`), toggle(agent)),
    agent.held_up.map((reason) => notice("warn", plain(reason))),
    workers.filter((w) => w.clock_skew_seconds).map((w) =>
      notice("warn", `The clock of ${w.name} is ${Math.round(number(w.clock_skew_seconds))} s off Redis's. Run NTP on both.`)),
    h(".figures",
      figure("lag", count(agent.lag)),
      figure("done in last minute", count(agent.last_minute), tasks("completed")),
      figure("running", count(agent.running + agent.ready), tasks("running")),
      figure("waiting", count(agent.waiting), tasks("waiting")),
      figure("need a person", count(agent.asking), "/inbox"),
      figure("failed", count(agent.failed), tasks("failed")),
      figure("unconfirmed", count(agent.insufficient_information), tasks("insufficient_information")),
      figure("oldest unfinished", agent.unfinished ? duration(agent.oldest_unfinished_seconds * 1000) : "–")),
    workers.length > 0 && h("p.soft", `Workers: ${workers.map((w) => `${w.name} (${w.running} running)`).join(", ")}`));
}

function toggle({ agent, paused_by: pausedBy }) {
  if (pausedBy) return button("button.primary", "Resume", "operator", () => post(`/agents/${agent}/resume`).then(() => "Resumed."));
  return button("button", "Pause", "operator", async () => {
    const reason = prompt(`Pause ${agent} on all workers? Say why:`);
    return reason !== null && post(`/agents/${agent}/pause`, { reason }).then(() => "Paused.");
  });
}
