// General helpers that do not depend on the DOM.

export const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

/** Return whether two values have the same JSON representation. */
export const isJsonEqual = (first, second) => JSON.stringify(first) === JSON.stringify(second);

export const clampToUnitInterval = (value) => Math.min(1, Math.max(0, value));

export const roundToDecimals = (value, decimalCount) => Number(value.toFixed(decimalCount));

/** Return the first of `items` with the lowest `getValue(item)`, or undefined if there are none. */
export function findMinimum(items, getValue) {
  return items.reduce((minimum, item) => (getValue(item) < getValue(minimum) ? item : minimum), items[0]);
}
