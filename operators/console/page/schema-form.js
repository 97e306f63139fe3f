// A form made from a JSON Schema. An edit is kept as typed, by the path of its field.

import { parse } from "./api.js";
import { field, h, jsonText, spelt } from "./dom.js";

const DEEPEST = 4;
const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;
const isObject = (value) => value?.constructor === Object;

// One schema for a field: references followed, parts merged, and "or null" set aside.
function flattened(schema, root, depth = 0) {
  if (!isObject(schema) || depth > 2 * DEEPEST) return {};
  const target = schema.$ref?.split("/").slice(1).reduce((within, name) => within?.[name], root);
  const forms = (schema.anyOf ?? schema.oneOf ?? []).filter((form) => form.type !== "null");
  const parts = [target, ...(schema.allOf ?? []), forms.length === 1 && forms[0]].map((part) => flattened(part, root, depth + 1));
  return [...parts, schema].reduce((all, part) => ({
    ...all, ...part,
    properties: { ...all.properties, ...part.properties },
    required: [...(all.required ?? []), ...(part.required ?? [])],
  }), {});
}

function kindOf(schema, value) {
  if (schema.enum || schema.type === "boolean" || typeof value === "boolean") return "choice";
  if (typeof value === "string") return "string";
  if (typeof value === "number" || JSON.isRawJSON(value)) return "number";
  const [type, ...others] = [schema.type].flat().filter((name) => name !== "null");
  if (value != null || others.length) return "json";
  return { string: "string", number: "number", integer: "number" }[type] ?? "json";
}

export function fieldsOf(given, value, root = given, path = [], isRequired = true) {
  const schema = flattened(given, root);
  const names = [...new Set([...Object.keys(isObject(value) ? value : {}), ...Object.keys(schema.properties ?? {})])];
  if (names.length && path.length < DEEPEST && (isObject(value) || (value == null && !path.length))) {
    return names
      .filter((name) => schema.properties?.[name] !== false)
      .flatMap((name) => fieldsOf(schema.properties?.[name], value?.[name], root, [...path, name], schema.required?.includes(name) ?? false));
  }
  const kind = kindOf(schema, value);
  const original = value === undefined || (value === null && kind !== "choice") ? "" : kind === "string" ? value : JSON.stringify(value);
  return [{ id: JSON.stringify(path), path, name: spelt(path.join(" › ")) || "JSON", schema, kind, value, original, isRequired }];
}

function typed({ name, kind, value }, text) {
  if (kind === "string") return text;
  if (!text.trim()) throw new Error(`“${name}” ${value === undefined ? "needs a value" : "can be changed, but not removed"}.`);
  if (kind === "number" && !NUMBER.test(text.trim())) throw new Error(`“${name}” takes a number, such as 19.90.`);
  try {
    return parse(text);
  } catch {
    throw new Error(`“${name}” takes JSON. Put quotes around a text.`);
  }
}

const withValue = (within, [name, ...rest], value) => (name === undefined ? value : { ...within, [name]: withValue(within?.[name], rest, value) });
export const changedIn = (fields, edits) => fields.filter(({ id, original }) => id in edits && edits[id] !== original);

// Throws if an edit cannot be read.
export function edited(fields, edits, value) {
  return changedIn(fields, edits).reduce((whole, own) => withValue(whole, own.path, typed(own, edits[own.id])), value);
}

export function schemaForm(fields, edits, onEdit, disabled) {
  function control({ id, kind, schema, original }) {
    const shared = { value: edits[id] ?? original, disabled: disabled || "const" in schema, onInput: ({ target }) => onEdit(id, target.value) };
    if (kind === "number") return h("input", shared, { inputMode: "decimal" });
    if (kind !== "choice") return h(`textarea.${kind}`, shared, { rows: 1, spellcheck: false });
    const options = new Set([original, ...(schema.enum ?? [true, false]).map((option) => JSON.stringify(option))]);
    return h("select", shared, [...options].map((value) => h("option", { value }, value && jsonText(parse(value)).replace(/^"|"$/g, ""))));
  }
  return h(".fields", fields.map((own) => h(".labelled", { key: own.id },
    field(own.isRequired || own.value !== undefined ? own.name : `${own.name} (optional)`, control(own)),
    own.schema.description && h("small.soft", own.schema.description.slice(0, 200)))));
}
