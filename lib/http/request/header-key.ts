import { parseItem } from 'structured-headers';
import { refuse } from '../../errors.js';
import { withoutRepeats } from '../../identity/keys.js';

/** How Node, fetch and proxies join a header that was sent twice. */
const JOINT = ', ';
const QUOTED = /^"(?:\\.|[^"\\])*"$/;

/** The key in a header's value. The IETF draft's `"abc"` and a bare `abc` are one key. */
export function parseHeaderKey(header: string | string[] | undefined): string | undefined {
  if (header === undefined) return undefined;
  const value = withoutRepeats(Array.isArray(header) ? header.join(JOINT) : header);
  if (!/^[\x20-\x7e]*$/.test(value)) {
    throw refuse.keyInvalid('has characters that are not printable ASCII');
  }
  if (!value.includes(JOINT) || QUOTED.test(value)) return unquote(value);

  const [key = '', ...repeats] = value.split(JOINT).map(withoutRepeats).map(unquote);
  if (repeats.every((repeat) => repeat === key)) return key;
  throw refuse.keyInvalid(
    'was sent twice with different values. A key with a comma and a space needs quotes',
  );
}

function unquote(value: string): string {
  if (!value.startsWith('"')) return value;
  try {
    return parseItem(value)[0] as string;
  } catch {
    throw refuse.keyInvalid('starts with a quote, but is not a well-formed quoted string');
  }
}
