import { button, get, post } from "./api.js";
import { badge, card, count, empty, h, table, taskLink, when } from "./dom.js";

export async function contracts({ kept }) {
  const tools = await get("/contracts");
  tools.sort((a, b) => b.violations.length - a.violations.length || b.new_fields.length - a.new_fields.length);
  // An acknowledged report keeps its place.
  kept.order ??= tools.map((report) => report.tool);
  tools.sort((a, b) => kept.order.indexOf(a.tool) - kept.order.indexOf(b.tool));
  return [h("h1", "Contracts"), tools.length ? tools.map(tool) : empty("No tool has replied yet", "Broken contracts, and fields that are new in a tool's replies, appear here.")];
}

function tool({ tool: name, violations, new_fields: fields, affected_tasks: affected }) {
  const state = violations.length ? badge("failed", `${count(affected)} affected`) : fields.length ? badge("changed", "new fields") : badge("unchanged", "no drift");
  const retry = () => post(`/contracts/${name}/retry`).then(({ retried }) => `${retried} retried.`);
  const forget = () => confirm(`Forget this report, and which tasks ${name} affected?`) && post(`/contracts/${name}/acknowledge`).then(() => "Acknowledged.");
  return card({ key: name },
    h(".row", h("h2", name), state, h("span.grow"),
      affected > 0 && button("button", "Retry affected tasks", "operator", retry),
      violations.length + fields.length > 0 && button("button", "Acknowledge", "operator", forget)),
    violations.length > 0 && table(["Where", "Expected", "Got", "Times", "Last"], violations.map((v) => [h("code", v.path || "the reply"), v.expected, v.actual, count(v.count), taskLink(v.last_task_id, when(v.last_at))])),
    fields.length > 0 && table(["New field", "First seen"], fields.map((found) => [h("code", found.path), when(found.first_at)])));
}
