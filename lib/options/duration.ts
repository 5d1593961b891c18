import ms from 'ms';
import { parse as parseIso } from 'tinyduration';

/**
 * Milliseconds, or text such as `'100ms'`, `'1.5h'`, `'90 minutes'`, `'1h30m'` or `'PT5M'`. Text with no
 * unit, such as `'86400'`, is refused.
 */
export type Duration = number | string;

const SECOND = 1000;
const MINUTE = 60 * SECOND;
const HOUR = 60 * MINUTE;
const DAY = 24 * HOUR;
const LONGEST = 100 * 365 * DAY;

const UNITS = [
  { size: DAY, short: 'd', long: 'day' },
  { size: HOUR, short: 'h', long: 'hour' },
  { size: MINUTE, short: 'm', long: 'minute' },
  { size: SECOND, short: 's', long: 'second' },
  { size: 1, short: 'ms', long: 'millisecond' },
];

/** Whole milliseconds, or NaN if this is no duration between 1 ms and 100 years. */
export function toMilliseconds(duration: unknown): number {
  const exact = typeof duration === 'string' ? parseText(duration.trim()) : duration;
  return typeof exact === 'number' && exact >= 1 && exact <= LONGEST ? Math.round(exact) : NaN;
}

/** What to write in place of a value that `toMilliseconds` does not take. */
export function durationAdvice(duration: unknown): string {
  const digits =
    typeof duration === 'string' ? /^\s*(\d+(?:\.\d+)?)\s*$/.exec(duration)?.[1] : undefined;
  return digits === undefined
    ? "Write a duration from 1 ms to 100 years, such as '30s', '1h30m', '7 days' or 'PT5M'."
    : `It has no unit. Write '${digits}s' for seconds or '${digits}ms' for milliseconds.`;
}

function parseText(text: string): number {
  if (/^p/i.test(text)) return parseIsoText(text.toUpperCase());
  // `ms` reads one amount, so '1 hour and 30 minutes' is cut after each unit.
  const amounts = text.split(/(?<=[a-z])(?:,?\s+and\s+|,?\s*)(?=\d)/i);
  return amounts.reduce((total, amount) => {
    const hasUnit = /^[\d.]+\s*[a-z]+$/i.test(amount);
    return total + (hasUnit ? ms(amount.replace(/\s/g, '') as ms.StringValue) : NaN);
  }, 0);
}

function parseIsoText(text: string): number {
  // The parser skips what it does not know, and months and years have no fixed length.
  if (!/^P(?:[\d.,]+[WD])*(?:T(?:[\d.,]+[HMS])+)?$/.test(text)) return NaN;
  try {
    const { weeks = 0, days = 0, hours = 0, minutes = 0, seconds = 0 } = parseIso(text);
    return (weeks * 7 + days) * DAY + hours * HOUR + minutes * MINUTE + seconds * SECOND;
  } catch {
    return NaN;
  }
}

/** `1h30m`. It is exact, and reads back as the same duration. */
export function formatDuration(milliseconds: number): string {
  return split(milliseconds)
    .map(({ count, short }) => `${count}${short}`)
    .join('');
}

/** `1 hour 30 minutes` */
export function durationInWords(milliseconds: number): string {
  return split(milliseconds)
    .map(({ count, long }) => `${count} ${long}${count === 1 ? '' : 's'}`)
    .join(' ');
}

function split(milliseconds: number): { count: number; short: string; long: string }[] {
  let rest = milliseconds;
  // People say 24 or 36 hours, and 2 days.
  return UNITS.slice(milliseconds < 2 * DAY ? 1 : 0).flatMap((unit) => {
    const count = Math.floor(rest / unit.size);
    rest %= unit.size;
    return count > 0 ? [{ ...unit, count }] : [];
  });
}
