import { get, may } from "./api.js";
import { choice, count, empty, field, h, notice, pager, reload, searchForm, words } from "./dom.js";
import { follow, nameOf, requestCard } from "./request.js";

const PAGE = 20;
const FILTERS = { agent: "Agent", tool: "Tool", kind: "Kind", group: "Group" };

// A card keeps its place until the list is cleared, also once it is decided. New ones go last.
export async function inbox({ query, kept, live }) {
  live();
  const found = await get("/inbox", { ...query, limit: PAGE });
  const items = (kept.items ??= new Map());
  const open = new Map(found.requests.map((request) => [nameOf(request), request]));
  for (const [name, request] of open) {
    if (items.has(name)) items.get(name).now = request;
    else if (items.size < PAGE) items.set(name, { asked: request });
  }
  await follow([...items].filter(([name]) => !open.has(name)).map(([, item]) => item));

  kept.choices ??= found.choices;
  const filters = Object.entries(FILTERS).filter(([name]) => kept.choices[name].length > 1 || query[name]);
  const isFiltered = Object.keys(query).length > 0;
  const shown = [...items.values()];
  const remaining = shown.filter((item) => !item.ending).length;
  const hasMore = found.matching > found.earlier + remaining;
  const summary = `${count(found.matching)} ${found.matching === found.total ? "open" : `of ${count(found.total)} open match`}, oldest first`;
  return [
    h(".row", h("h1.grow", "Inbox"), h("button", { onClick: reload, disabled: remaining === shown.length }, "Clear decided")),
    !may("approver") && notice("", "You can read these, but deciding needs the role approver."),
    searchForm("/inbox", query, "Any words of the event, the arguments, the key or an ID",
      filters.map(([name, title]) => field(title, choice(name, kept.choices[name], query[name], "any", name === "kind" ? words : String)))),
    h(".steady", pager("/inbox", query, summary, hasMore && shown.length > 0 && shown.map(({ asked }) => asked.cursor).sort().at(-1))),
    h("p.soft.keys", "Keys: j and k go to the next and previous request, e edits, a goes to Approve, r to the reason, and Enter confirms. Esc leaves a field, and / searches."),
    shown.map(requestCard),
    !shown.length && (isFiltered ? empty("No request matches", "It may have been decided. Its task says by whom.")
      : empty("Nothing waits for a person", "Writes to approve, and writes whose result is unknown, appear here.")),
  ];
}
