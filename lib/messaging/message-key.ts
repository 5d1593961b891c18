import { isUtf8 } from 'node:buffer';
import { refuse } from '../core/errors.js';
import { acceptKey, select, type HandlerRules } from '../core/identity/selectors.js';

/** The `key` option, or else the payload's `idempotencyKey`, or else the transport's header. */
export function messageKey(
  rules: HandlerRules,
  inputs: readonly unknown[],
  headers: () => Iterable<[string, unknown]>,
): string | undefined {
  const { settings, header } = rules;
  if (settings.key !== undefined) return acceptKey(rules, select(settings.key, inputs));
  const payload = inputs[0] as { idempotencyKey?: unknown } | undefined;
  return acceptKey(rules, payload?.idempotencyKey ?? (header && headerValue(headers(), header)));
}

function headerValue(headers: Iterable<[string, unknown]>, header: string): unknown {
  const values = [...headers]
    .filter(([name]) => name.toLowerCase() === header)
    .flatMap(([, value]) => value)
    .map((value) => (Buffer.isBuffer(value) ? textOf(value) : value));
  if (new Set(values).size > 1) throw refuse.keyInvalid('was sent twice with different values');
  return values[0];
}

/** Binary ids, decoded as text, would all become the same run of replacement characters. */
function textOf(bytes: Buffer): string {
  return bytes.toString(isUtf8(bytes) ? 'utf8' : 'hex');
}
