// Formatting of /api/footfall. Its times are shown as the site's clock reads them, whatever the browser's time zone.
import { formatNumber, getUncertaintyTexts } from "./format.js";

const DAY_MS = 86_400_000;
const DATE_OPTIONS = { weekday: "short", day: "numeric", month: "short" };

/** Return the date of a local ISO 8601 time or date, as YYYY-MM-DD. */
export const getDateText = (localTime) => localTime.slice(0, 10);

/** Return the time of day of a local ISO 8601 time, as HH:MM. */
export const getClockText = (localTime) => localTime.slice(11, 16);

const parseDate = (localTime) => new Date(`${getDateText(localTime)}T00:00Z`);

export function addDays(localTime, dayCount) {
  return getDateText(new Date(parseDate(localTime).getTime() + dayCount * DAY_MS).toISOString());
}

/** Return the number of days from `firstDate` to `lastDate`, including both. */
export const countDays = (firstDate, lastDate) => (parseDate(lastDate) - parseDate(firstDate)) / DAY_MS + 1;

/** Return a function that formats the date of a local time with the `options` of Intl.DateTimeFormat. */
export function createDateFormatter(options) {
  const { format } = new Intl.DateTimeFormat([], { ...options, timeZone: "UTC" });
  return (localTime) => format(parseDate(localTime));
}

export const formatDate = createDateFormatter(DATE_OPTIONS);
export const formatFullDate = createDateFormatter({ ...DATE_OPTIONS, year: "numeric" });

/** Format the dates of a range. A range that ends at midnight does not include the date of `until`. */
export function formatDateRange({ since, until }) {
  const lastDate = until.includes("T00:00:00") ? addDays(until, -1) : getDateText(until);
  const format = new Intl.DateTimeFormat([], { ...DATE_OPTIONS, year: "numeric", timeZone: "UTC" });
  return format.formatRange(parseDate(since), parseDate(lastDate));
}

/** Format the crossings of `row` in `direction`, which is "in" or "out", with the symbol of their uncertainty. */
export function formatCrossings(row, direction) {
  return (row[direction] === null ? "" : getUncertaintyTexts(row.uncertainty).symbol) + formatNumber(row[direction]);
}

export const formatHourCount = (hourCount) => `${formatNumber(hourCount)} ${hourCount === 1 ? "hour" : "hours"}`;

/** Format a fraction as a percentage. It is rounded down, so that only a complete period reads 100%. */
export function formatCoverage(coverage) {
  const percentage = Math.floor(Math.round(coverage * 1e6) / 1e4);
  return coverage > 0 && !percentage ? "< 1%" : `${percentage}%`;
}
