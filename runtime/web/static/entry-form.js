// The form that edits one camera, group or alarm. A field has a `key` and a `label`, and optionally:
//
//   options                    `[value, label]` pairs, from which the user selects one
//   checkboxes                 `[value, label]` pairs, from which the user selects any number
//   isCompatible(a, b)         whether the checkboxes with these two values may both be selected
//   numberFormat               the options of `parseNumber`, for a numeric field
//   type, placeholder          the attributes of its input
//   requiredMessage            the error that is shown if the field is empty
//   isVisible(rawValues)       whether the field applies, given the unparsed values of all fields by key
//   help                       a help text, or a function of `rawValues` that returns one
//   createPreview(rawValues)   an element to show below the field
import { createElement, querySelector, setText } from "./dom.js";
import { capitalizeText, formatInputValue, parseNumber } from "./format.js";
import { guardUnsavedChanges, saveAndCloseDialog } from "./save-dialog.js";
import { isJsonEqual } from "./utils.js";

const NAME_FIELD = { key: "name", label: "Name", requiredMessage: "Give it a name." };

const dialog = querySelector("#entry");
const form = querySelector("form", dialog);
let fields = [];
let initialRawValues;

const getFieldElement = (key) => querySelector(`[data-key="${key}"]`, form);
const getInputs = (key) => [...getFieldElement(key).querySelectorAll("input, select")];
const getRawValues = () => Object.fromEntries(fields.map((field) => [field.key, getRawValue(field)]));

function getRawValue({ key, checkboxes }) {
  const inputs = getInputs(key);
  return checkboxes ? inputs.filter((input) => input.checked).map((input) => input.value) : inputs[0].value;
}

function createCheckbox(value, label, checked) {
  const input = createElement("input", { type: "checkbox", value, checked });
  return createElement("label", { className: "checkbox-label" }, input, label);
}

function createInput({ options, numberFormat, type = "text", placeholder = "" }, value) {
  const createOption = ([option, label]) =>
    createElement("option", { value: option, selected: option === value }, label);
  const input = options
    ? createElement("select", {}, ...options.map(createOption))
    : createElement("input", {
        type,
        placeholder,
        value: numberFormat ? formatInputValue(value) : (value ?? ""),
        inputMode: numberFormat ? "decimal" : "text",
        spellcheck: false,
      });
  return Object.assign(input, { autocomplete: type === "password" ? "new-password" : "off", autocapitalize: "off" });
}

function createFieldElement(field, value) {
  const { key, label, checkboxes } = field;
  const element = createElement(checkboxes ? "fieldset" : "div", { className: "field" });
  element.dataset.key = key;
  if (checkboxes) {
    element.append(createElement("legend", {}, label));
    element.append(...checkboxes.map(([name, text]) => createCheckbox(name, text, value?.includes(name))));
  } else {
    element.append(createElement("label", {}, createElement("span", {}, label), createInput(field, value)));
  }
  element.append(
    createElement("p", { className: "muted help" }),
    createElement("p", { className: "error", role: "alert" }),
    createElement("div", { className: "preview" }),
  );
  return element;
}

/** Update the visibility, help text, preview and checkboxes of each field from the current input. */
function refreshFields() {
  const rawValues = getRawValues();
  for (const { key, isVisible, help = "", createPreview, isCompatible } of fields) {
    const element = getFieldElement(key);
    element.hidden = isVisible ? !isVisible(rawValues) : false;
    setText(querySelector(".help", element), typeof help === "function" ? help(rawValues) : help);
    if (createPreview) querySelector(".preview", element).replaceChildren(createPreview(rawValues));
    for (const input of isCompatible ? getInputs(key) : []) {
      input.disabled = !rawValues[key].every((value) => isCompatible(value, input.value));
    }
  }
}

/** Show `message` at the field `key`; an empty message clears the error. Return false if that field is not shown. */
function setFieldError(key, message) {
  const element = getFieldElement(key);
  if (!element || element.hidden) return false;
  setText(querySelector(".error", element), message);
  getInputs(key)[0].ariaInvalid = Boolean(message);
  if (message) querySelector('[aria-invalid="true"]', form).focus();
  return true;
}

function parseField(field) {
  if (getFieldElement(field.key).hidden) return null;
  const rawValue = getRawValue(field);
  if (field.requiredMessage && !String(rawValue).trim()) throw new Error(field.requiredMessage);
  if (field.options) return field.options.find(([option]) => String(option) === rawValue)[0];
  return field.numberFormat ? parseNumber(rawValue, field.numberFormat) : rawValue;
}

/** Return the parsed values by key. If any field is invalid, show its error and return null. */
function parseForm() {
  const values = {};
  for (const field of fields) {
    try {
      values[field.key] = parseField(field);
      setFieldError(field.key, "");
    } catch (error) {
      setFieldError(field.key, error.message);
    }
  }
  return fields.every(({ key }) => key in values) ? values : null;
}

/**
 * Open the form for `entry`, an item of /api/settings. A new entry has no `name`.
 * `transformValues` converts the parsed values of `entryFields` to the values that are saved.
 */
export function openEntryForm(
  entry,
  entryFields,
  { transformValues = (values) => values, initialValues = entry.values, onSaved },
) {
  const { kind, name: savedName = null } = entry;
  const isNew = savedName === null;
  fields = [NAME_FIELD, ...entryFields];
  const fieldValues = { ...initialValues, name: savedName };
  form.replaceChildren(...fields.map((field) => createFieldElement(field, fieldValues[field.key])));
  initialRawValues = getRawValues();
  refreshFields();
  setText(querySelector("#entry-title"), isNew ? `New ${kind}` : `${capitalizeText(kind)}: ${savedName}`);
  setText(querySelector(".footer .error", dialog), "");

  // The API lists a source in redacted form, so its id is compared instead.
  const seenSource = entry.source_id ? { source_id: entry.source_id } : {};
  const savedValues = isNew ? {} : { ...entry.values, ...seenSource };
  delete savedValues.source;

  async function saveEdit(edit) {
    const showFieldError = ({ field, message }) => setFieldError(field, capitalizeText(message));
    if (await saveAndCloseDialog(dialog, { edits: [edit] }, showFieldError)) onSaved?.();
  }

  form.onsubmit = (event) => {
    event.preventDefault();
    const parsedValues = parseForm();
    if (!parsedValues) return;
    const { name, ...values } = parsedValues;
    saveEdit({
      kind,
      was: savedName,
      name: name === savedName ? name : name.trim(),
      seen: savedValues,
      values: transformValues(values),
    });
  };
  const removeButton = querySelector(".remove", dialog);
  removeButton.hidden = isNew;
  removeButton.onclick = () => {
    if (confirm(`Remove the ${kind} ${savedName}?`)) saveEdit({ kind, was: savedName, seen: seenSource });
  };
  dialog.showModal();
}

form.oninput = ({ target }) => {
  setFieldError(target.closest("[data-key]").dataset.key, "");
  refreshFields();
};
dialog.addEventListener("close", () => {
  if (dialog.open) return;
  fields = [];
  form.replaceChildren(); // This removes any password from the document.
});
guardUnsavedChanges(dialog, () => !isJsonEqual(getRawValues(), initialRawValues));
