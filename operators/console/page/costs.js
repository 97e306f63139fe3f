import { get, money } from "./api.js";
import { card, count, empty, figure, h, heading, link, notice, number, table, words } from "./dom.js";

const ROWS = 15;
const tokens = (row) => row.input_tokens + row.output_tokens;
const short = new Intl.NumberFormat("en", { notation: "compact" });
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeZone: "UTC" });
const period = (from, to) => dates.formatRange(new Date(from), new Date(to));

export async function costs({ query }) {
  const report = await get("/costs", query);
  const { total, by } = report;
  const earlier = report.days.filter(({ day }) => day < report.from);
  const top = [
    heading("h1", "Costs", [1, 7, 30].map((days) => link(`/costs?days=${days}`, days > 1 ? `${days} days` : "Today"))),
    h("p.soft", `${period(report.from, report.to)}. “Before” is ${period(earlier[0].day, earlier.at(-1).day)}. A day ends at midnight UTC.`),
  ];
  if (!by.agent.length) return [top, empty("Nothing has been spent", "A task's tokens are counted here when it ends.")];
  const unpriced = by.model.filter((row) => row.cost == null).map((row) => row.name);
  return [
    top,
    unpriced.length > 0 && notice("warn", `No price is known for ${unpriced.join(", ")}. Set “prices” on the model.`),
    total.lost_calls > 0 && notice("warn", `${count(total.lost_calls)} model call(s) were lost in a crash or a timeout, and may have been charged on top.`),
    card(
      h(".figures",
        figure(`cost; ${money(total.before.cost)} before`, money(total.cost)),
        figure(`tokens; ${count(tokens(total.before))} before`, count(tokens(total))),
        figure(`tasks; ${count(total.before.tasks)} before`, count(total.tasks))),
      chart(report, unpriced.length === 0)),
    h(".columns",
      report.wordiest.length > 0 && card(h("h2", "Wordiest task types"), table(["Task type", "Tokens a task"], report.wordiest.map((r) => [r.task_type, count(r.tokens_per_task)]))),
      report.largest_results.length > 0 && card(h("h2", "Largest results"), table(["Tool", "Bytes"], report.largest_results.map((r) => [r.tool, count(r.bytes)])))),
    report.agents_by_model.length > 0 && agentsByModel(report.agents_by_model),
    Object.entries(by).map(([name, rows]) => rows.some((row) => row.name) && breakdown(name, rows)),
  ];
}

function chart({ days, from }, inMoney) {
  const valueOf = inMoney ? (day) => number(day.cost) : tokens;
  const highest = Math.max(...days.map(valueOf)) || 1;
  const columns = days.map((day) => {
    const bar = h("i", { style: { height: `${(75 * valueOf(day)) / highest}%` } });
    const label = inMoney ? money(day.cost) : short.format(tokens(day));
    const isRoomy = days.length <= 14;
    return h(day.day < from ? ".earlier" : "", { title: `${day.day}: ${label}` }, h("span", isRoomy && valueOf(day) > 0 && label), bar, h("", h("span", isRoomy && day.day.slice(5, 8)), day.day.slice(8)));
  });
  return [h("h2", inMoney ? "Cost by day" : "Tokens by day"), h(".chart", columns)];
}

function agentsByModel(rows) {
  const [agents, models] = ["agent", "model"].map((name) => [...new Set(rows.map((row) => row[name]))]);
  const cell = (row) => (row ? [money(row.cost), h("span.soft", ` · ${count(tokens(row))} tokens`)] : "–");
  const cells = agents.map((agent) => [agent, ...models.map((model) => cell(rows.find((row) => row.agent === agent && row.model === model)))]);
  return card(h("h2", "Agents by model"), table(["Agent", ...models], cells));
}

function breakdown(name, rows) {
  const columns = name === "tool"
    ? { Calls: (r) => count(r.tool_calls), "Calls before": (r) => count(r.before.tool_calls), "Result bytes": (r) => count(r.result_bytes), Largest: (r) => count(r.largest_result_bytes) }
    : { "Model calls": (r) => count(r.model_calls), Input: (r) => count(r.input_tokens), Cached: (r) => count(r.cached_tokens), Output: (r) => count(r.output_tokens), Cost: (r) => money(r.cost), "Cost before": (r) => money(r.before.cost) };
  const cells = rows.slice(0, ROWS).map((row) => [row.name || "none", ...Object.values(columns).map((cell) => cell(row))]);
  return card(h("h2", `By ${words(name)}`), table(["Name", ...Object.keys(columns)], cells), rows.length > ROWS && h("p.soft", `The top ${ROWS} of ${count(rows.length)}.`));
}
