import { button, may, post, say } from "./api.js";
import { card, choice, count, field, form, h, notice, table, when, words } from "./dom.js";

const COUNTED = ["unfinished_tasks", "finished_tasks", "memories", "business_keys", "cached_reads", "data_keys"];
const changed = () => dispatchEvent(new Event("changed"));

export function privacy({ kept }) {
  async function lookUp({ kind, name }) {
    kept.subject = { [kind]: name };
    kept.plan = kept.receipt = null;
    const asked = kept.subject;
    try {
      const plan = await post("/subjects/erase", { ...asked, only_plan: true });
      if (asked === kept.subject) kept.plan = plan;
    } catch (error) {
      say(error.message, true);
    }
    changed();
  }
  return [
    h("h1", "Privacy"),
    h("p.soft", "Export or erase all that Stepline holds on one customer. An event key reaches its memory, and its tasks that have no user."),
    may("operator")
      ? form("form.row", lookUp,
        field("Customer by", choice("kind", ["user", "key"], "user", null, (kind) => (kind === "key" ? "event key" : kind))),
        field("Name", h("input", { name: "name", required: true }), "grow"),
        h("button.primary", "Look up"))
      : notice("warn", "This needs the role operator."),
    kept.plan && planned(kept),
    kept.receipt && card(h("h2", `Erased the ${Object.entries(kept.subject)[0].join(" ")}`), h("p", "Receipt ", h("code", kept.receipt.id), ", ", when(kept.receipt.erased_at)), summary(kept.receipt)),
  ];
}

function planned(kept) {
  const { subject, plan } = kept;
  const title = Object.entries(subject)[0].join(" ");
  async function erase() {
    if (!confirm(`Erase the ${title}? This cannot be undone.`)) return;
    const receipt = await post("/subjects/erase", subject);
    Object.assign(kept, { receipt, plan: null });
    return "Erased.";
  }
  async function download() {
    const text = JSON.stringify(await post("/subjects/export", subject), null, 2);
    const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
    Object.assign(document.createElement("a"), { href, download: `export-${plan.subject.slice(0, 9)}.json` }).click();
    URL.revokeObjectURL(href);
  }
  return card(
    h(".row", h("h2.grow", `Held on the ${title}`), button("button", "Export", "operator", download), button("button", "Erase", "operator", erase)),
    COUNTED.every((name) => !plan[name]) && notice("warn", "Redis holds nothing under this name. Check how it is spelt."),
    summary(plan));
}

function summary(report) {
  const doubts = report.writes_in_doubt;
  return [
    table(COUNTED.map((name) => words(name).replace(/^./, (first) => first.toUpperCase())), [COUNTED.map((name) => count(report[name]))]),
    doubts.length > 0 && notice("warn", "These writes may have happened. Look them up in the tools' own systems."),
    doubts.length > 0 && table(["Tool", "Idempotency key", "Task"], doubts.map((write) => [write.tool, h("code", write.idempotency_key), write.task_id])),
    h("h3", "What remains"),
    h("ul", report.remains.map((line) => h("li", line))),
  ];
}
