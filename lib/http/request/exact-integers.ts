import { digest, fingerprintOf, type Doubts } from '../../core/identity/fingerprint.js';
import type { HttpRequest } from './request.js';

/** A string may lack its closing quote, or the search would start again at each quote inside it. */
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"?|-?\d[\d.eE+-]*/g;
const LONG_INTEGER = /^(-?\d{16,})(?:\.0+)?$/;

/**
 * `JSON.parse` rounds an integer past 2^53, so that two ids may become one. Where `parts` hold
 * such a number and the request has its raw body, the digits that were sent count as well.
 */
export function fingerprintExactly(
  parts: readonly unknown[],
  request: Pick<HttpRequest, 'rawBody'> | undefined,
  doubts: Doubts,
): string {
  const rawBody = request?.rawBody;
  if (!Buffer.isBuffer(rawBody)) return fingerprintOf(parts, doubts);

  const suspects = new Set<number>();
  const rounded = fingerprintOf(parts, { ...doubts, unsafeInteger: (n) => suspects.add(n) });
  const digits = suspects.size > 0 && lostDigits(new TextDecoder().decode(rawBody), suspects);
  return digits ? fingerprintOf([rounded, digits], doubts) : rounded;
}

/** Each rounded integer with its path, sorted so that the order of properties does not count. */
function lostDigits(json: string, suspects: Set<number>): string[] | undefined {
  // Every other string and number becomes null, so that only those integers are left as strings.
  const skeleton = json.replace(STRING_OR_NUMBER, (token, at: number) => {
    if (isName(json, at + token.length)) return token;
    const digits = LONG_INTEGER.exec(token)?.[1];
    return digits && suspects.has(Number(digits)) && !isExact(digits) ? `"${digits}"` : 'null';
  });
  try {
    const found = stringsIn(JSON.parse(skeleton), '', []);
    return found.length > 0 ? found.sort() : undefined;
  } catch {
    // The app's own parser read it, and it is not JSON.
    return undefined;
  }
}

function isName(json: string, end: number): boolean {
  const colon = /\s*:/y;
  colon.lastIndex = end;
  return colon.test(json);
}

function isExact(digits: string): boolean {
  const number = Number(digits);
  return Number.isFinite(number) && String(BigInt(number)) === digits;
}

/** The path is a digest, or one long name would be copied for every integer below it. */
function stringsIn(value: unknown, path: string, found: string[]): string[] {
  if (typeof value === 'string') found.push(`${path} ${value}`);
  if (typeof value !== 'object' || value === null) return found;
  for (const [name, field] of Object.entries(value)) {
    if (field !== null) stringsIn(field, digest(JSON.stringify([path, name])), found);
  }
  return found;
}
