import { randomUUID } from 'node:crypto';
import type { Call } from '../engine/call.js';
import { readId, type Id } from '../identity/keys.js';
import { tenantPart, type HandlerRules } from '../identity/selectors.js';
import { buildStoreKey } from '../identity/store-key.js';

/** No sender will bring its key again, so it need not wait as long as an event does. */
const LONGEST_UNDO_AFTER = 3_600_000;

/**
 * For a call with no key: one with a random key, if its work may use follow-ups. Only a claimed key can
 * keep an attempt from committing once it has been undone.
 */
export async function buildKeylessCall(
  rules: HandlerRules,
  context?: unknown,
): Promise<Call | undefined> {
  if (!rules.needsRandomKey()) return undefined;
  const { settings, origin, given } = rules;
  let tenant: Id | undefined;
  try {
    tenant = readId(await tenantPart(rules, context).select?.());
  } catch {
    // The selector may be written for callers who have signed in. The call runs as any with no key does.
    return undefined;
  }
  const key = randomUUID();
  const undoAfter = Math.min(settings.undoAfter, given.undoAfter ? Infinity : LONGEST_UNDO_AFTER);
  return {
    key,
    storeKey: buildStoreKey({ tenant, key: { text: key } }, origin.process),
    fingerprint: '',
    policy: { ...settings, undoAfter },
    origin,
    tenant: tenant?.text,
    isKeyless: true,
  };
}
