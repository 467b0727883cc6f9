// Formatting and parsing of numbers, times and messages.

// Group 1 is a number, which may have spaces between its thousands. Group 2 is the text after it.
const NUMBER_PATTERN = /^(\d{1,3}(?: \d{3})+(?:[.,]\d+)?|\d*[.,]?\d+)\s*(.*)$/;
// In a number such as 1,250, the separator could mark either decimals or thousands.
const AMBIGUOUS_NUMBER_PATTERN = /^[1-9]\d{0,2}[.,]\d{3}$/;

const UNCERTAINTY_TEXTS = {
  may_be_low: { symbol: "≥ ", qualifier: "at least ", label: "may be low" },
  may_be_high: { symbol: "≤ ", qualifier: "at most ", label: "may be high" },
  unknown: { symbol: "≈ ", qualifier: "about ", label: "may be low or high" },
};

/** Return the `symbol` and `qualifier` that precede a value with the API's `uncertainty`, and a `label` for it. */
export const getUncertaintyTexts = (uncertainty) =>
  UNCERTAINTY_TEXTS[uncertainty] ?? { symbol: "", qualifier: "", label: "" };

/** Return the uncertainty of a sum whose terms have the uncertainties `first` and `second`. */
export function combineUncertainties(first, second) {
  if (first === "none" || first === second) return second;
  return second === "none" ? first : "unknown";
}

export const capitalizeText = (text) => (text ? text[0].toUpperCase() + text.slice(1) : "");

export const joinSentences = (messages) => messages.map(capitalizeText).join(". ");

/** Format `value` in the browser's locale. A null or undefined value is shown as a dash. */
export function formatNumber(value, decimalCount = 0) {
  if (value == null) return "–";
  return value.toLocaleString(undefined, { minimumFractionDigits: decimalCount, maximumFractionDigits: decimalCount });
}

/** Format a mean or peak count. Both have the same precision, so that a mean never appears to exceed its peak. */
export function formatChartCount(value) {
  return value.toLocaleString(undefined, { maximumFractionDigits: value < 100 ? 1 : 0 });
}

/** Format `value` with enough decimals to compare it with `threshold`. */
export function formatMeasurement(value, threshold = value) {
  if (Number.isInteger(value)) return formatNumber(value);
  if (Math.abs(threshold) < 1) return formatNumber(value, 3);
  return formatNumber(value, Math.abs(threshold) < 5 ? 2 : 1);
}

export function formatInterval([low, high]) {
  return low === high ? `likely ${formatNumber(low)}` : `likely ${formatNumber(low)} to ${formatNumber(high)}`;
}

/** Convert an ISO 8601 time to Unix seconds. */
export const parseTimestamp = (isoTime) => Date.parse(isoTime) / 1000;

let isSiteInOtherTimeZone = false;

/** Record whether the site's `local_time`, in ISO 8601 with its offset, differs from the browser's local time. */
export function compareSiteTimeZone({ local_time: siteTime }) {
  const timeWithoutOffset = siteTime?.replace(/[+-][\d:]+$/, "");
  isSiteInOtherTimeZone = Date.parse(timeWithoutOffset) !== Date.parse(siteTime);
}

/**
 * Format Unix seconds in the browser's time zone, which is named if it is not the site's.
 * The date is omitted if it is today, and likewise the year.
 */
export function formatLocalTime(unixS, includeSeconds = true) {
  const date = new Date(unixS * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], {
    ...(isToday ? {} : { weekday: "short", day: "numeric", month: "short" }),
    year: date.getFullYear() === new Date().getFullYear() ? undefined : "numeric",
    hour: "2-digit",
    minute: "2-digit",
    second: includeSeconds ? "2-digit" : undefined,
    hourCycle: "h23",
    timeZoneName: isSiteInOtherTimeZone ? "short" : undefined,
  });
}

export function formatDuration(durationS) {
  if (durationS < 90) return `${Math.round(durationS)} s`;
  const minutes = Math.round(durationS / 60);
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/**
 * Parse user input that has a decimal point or comma and may end with `unit`.
 * Return null for empty `text`. Throw an Error if it is invalid or ambiguous, or if it is 0 without `allowZero`.
 */
export function parseNumber(text, { unit = "", allowZero = false } = {}) {
  if (!text.trim()) return null;
  const [, digits, suffix] = text.normalize("NFKC").trim().match(NUMBER_PATTERN) ?? [];
  if (!digits || (suffix && suffix.toLowerCase() !== unit.normalize("NFKC"))) {
    throw new Error("Type a number, such as 12 or 12.5.");
  }
  if (AMBIGUOUS_NUMBER_PATTERN.test(digits)) {
    throw new Error(`${digits} is ambiguous. Type ${digits.replace(/[.,]/, "")}, or ${digits.replace(",", ".")}0.`);
  }
  const value = Number(digits.replaceAll(" ", "").replace(",", "."));
  if (!value && !allowZero) throw new Error("This must be more than 0.");
  return value;
}

/** Format `value` for an input field, so that `parseNumber` returns the same value. */
export function formatInputValue(value) {
  const text = value == null ? "" : String(value);
  return AMBIGUOUS_NUMBER_PATTERN.test(text) ? `${text}0` : text;
}

/** Describe the `history_error` of an API response, or return an empty string if it has none. */
export function formatHistoryError({ history_error: message }) {
  return message ? `Only recent data is shown. ${capitalizeText(message)}` : "";
}
