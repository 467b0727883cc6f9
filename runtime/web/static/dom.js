// DOM helpers. Names come from users, so text must reach the page only through `textContent` and `value`.
import { capitalizeText } from "./format.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

export const querySelector = (selector, parent = document) => parent.querySelector(selector);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createSvgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS(SVG_NAMESPACE, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Set the text of `element`. Unchanged text is not rewritten, so the user's selection is preserved. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Position `element` at `[x, y]`, given as fractions of its parent's size, and return it. */
export function setRelativePosition(element, [x, y]) {
  Object.assign(element.style, { left: `${x * 100}%`, top: `${y * 100}%` });
  return element;
}

/**
 * Render one clone of the template `templateId` in `parent` for each of `items`.
 * `renderItem(element, item, index)` updates a clone. A clone is reused while `getKey(item, index)` stays the same.
 */
export function renderList(parent, templateId, items, renderItem, getKey = (item, index) => item.name ?? index) {
  const keys = items.map(getKey);
  const childrenByKey = new Map();
  for (const child of [...parent.children]) {
    if (keys.includes(child.key)) childrenByKey.set(child.key, child);
    else child.remove();
  }
  items.forEach((item, index) => {
    const child = childrenByKey.get(keys[index]) ?? cloneTemplate(templateId, keys[index]);
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    renderItem(child, item, index);
  });
}

/** List the names of `places` in `select`, and retain the selection if that place still exists. */
export function renderPlaceOptions(select, places) {
  const selectedName = select.value;
  renderList(select, "option", places, (option, { name }) => {
    setText(option, name);
    option.value = name;
  });
  if (select.value !== selectedName && places.some(({ name }) => name === selectedName)) select.value = selectedName;
}

/**
 * Make a click on `button` run the async function `action`, and show any error in an alert.
 * Further clicks are ignored until it ends. The attribute `disabled` is not used, because it drops the keyboard focus.
 */
export function setButtonAction(button, action) {
  button.onclick = async () => {
    if (button.ariaDisabled) return;
    button.ariaDisabled = true;
    try {
      await action();
    } catch (error) {
      alert(capitalizeText(error.message));
    }
    button.ariaDisabled = null;
  };
}

function cloneTemplate(templateId, key) {
  const clone = querySelector(`template#${templateId}`).content.firstElementChild.cloneNode(true);
  clone.key = key;
  return clone;
}

/** Return the position of a pointer event as fractions of the size of `element`. */
export function getPointerPosition({ clientX, clientY }, element) {
  const bounds = element.getBoundingClientRect();
  return [(clientX - bounds.left) / bounds.width, (clientY - bounds.top) / bounds.height];
}

/** Return the distance in CSS pixels between two points that are fractions of the size of `element`. */
export function getDistancePx([ax, ay], [bx, by], element) {
  return Math.hypot((ax - bx) * element.clientWidth, (ay - by) * element.clientHeight);
}

/** The unit vector `[x, y]` of each arrow key. */
export const ARROW_KEY_VECTORS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
