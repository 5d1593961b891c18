import type { Call } from '../engine/call.js';
import { withoutResult, type StoredRecord } from '../engine/record.js';
import { newToken, storeNameOf, type StoredKey } from '../engine/store.js';
import type { StoreClient } from '../engine/store-client.js';
import { misuse } from '../errors.js';
import { createKeyFilter, findOwner, parseStoreKey, type KeyParts } from '../identity/store-key.js';
import type { EraseOptions } from '../options/options.js';
import type { Runtime } from '../runtime.js';
import { readOutbox } from './follow-up-list.js';
import { prefixesOf, Scan } from './scan.js';
import { unlessUnreadable } from './step-index.js';

/** How many results and step values `erase` has removed, and how many it has left. Nothing is left if all but `erased` are 0. */
export interface Erasure {
  readonly erased: number;
  /** Of work that is still running. Call `erase` again when that has ended. */
  readonly running: number;
  /** This instance cannot read them, as when it lacks their encryption key. */
  readonly unreadable: number;
  /**
   * They may be this owner's, but the store cannot tell. Either the key is so long that only its hash is left, or
   * you gave a `tenant` in a module with no `tenant` option, and the key has no tenant. They go when their `ttl`
   * ends. `{ scope, tenant: false }` erases those of one user that have no tenant.
   */
  readonly unknownOwner: number;
  /** Follow-ups that have yet to run, and keep their data until then. */
  readonly followUps: number;
}

type Outcome = keyof Erasure | 'nothing';

/** A write is refused because the record has just changed, which it does once or twice at most. */
const MAX_TRIES = 3;

export async function erase(runtime: Runtime, owner: EraseOptions): Promise<Erasure> {
  const { store, storeClient, configuration } = runtime;
  const filter = createKeyFilter(owner);
  if (![owner.scope, owner.tenant].some(isId)) {
    throw misuse('erase() needs the id of a scope or a tenant, as in erase({ scope: user.id }).');
  }
  const counts = { erased: 0, running: 0, unreadable: 0, unknownOwner: 0, followUps: 0 };
  if (!configuration.snapshot.enabled) return counts;
  const missing = (['list', 'replaceRecord'] as const).filter((name) => !store[name]);
  if (missing.length > 0) {
    throw misuse(`${storeNameOf(store)} cannot erase: it has no ${missing.join('() and no ')}().`);
  }

  // With no tenant option, a key that has no tenant may be any tenant's.
  const withNoTenant =
    isId(owner.tenant) && !configuration.snapshot.tenant
      ? createKeyFilter({ ...owner, tenant: false })
      : undefined;
  const isInDoubt = (parts: KeyParts): boolean =>
    parts.key === undefined || withNoTenant?.matches(parts) === true;
  const scan = new Scan(runtime);
  const visit = async (stored: StoredKey): Promise<Outcome> => {
    const place = await scan.locate(stored);
    // A slot holds only the name of a step.
    if (!place || place.kind === 'slot') return 'nothing';
    const call = scan.callFor(stored.key);
    let { parts } = place;
    if (isInDoubt(parts)) {
      const held = await readResult(storeClient, call);
      if (held === 'none') return 'nothing';
      parts = findOwner(held?.context) ?? parts;
      if (isInDoubt(parts)) return 'unknownOwner';
    }
    if (!filter.matches(parts)) return 'nothing';
    const parent = place.kind === 'step' ? scan.callFor(place.callKey) : undefined;
    return (await unlessUnreadable(() => eraseKey(storeClient, call, parent))) ?? 'unreadable';
  };
  for await (const outcome of scan.map(prefixesOf(withNoTenant ?? filter), visit)) {
    if (outcome !== 'nothing') counts[outcome]++;
  }
  for await (const { key, entry } of readOutbox(runtime)) {
    const hasData = entry.kind === 'afterCommit' || (entry.values && entry.stage !== 'done');
    const parts = parseStoreKey(key) ?? {};
    if (hasData && (isInDoubt(parts) || filter.matches(parts))) counts.followUps++;
  }
  // Not an error, since handlers, service calls or another app may have given their keys a tenant.
  if (withNoTenant && counts.unknownOwner > 0) {
    runtime.log.warnOnce(
      'erase() was given a tenant, but the module has no tenant option, so it cannot tell which tenant some keys belong to. ' +
        "An id such as request.user.orgId does not give a key a tenant. Erase each of the tenant's users with " +
        '{ scope, tenant: false }. That also erases a user of another tenant who has the same id.',
    );
  }
  return counts;
}

function isId(id: unknown): boolean {
  return id !== undefined && id !== false;
}

/** Erases the result of a call, or with `parent` the value of a step. Neither is removed, or it would run again. */
async function eraseKey(store: StoreClient, call: Call, parent?: Call): Promise<Outcome> {
  // Running work may need its steps again, as when its transaction is rerun.
  if (parent && (await store.get(parent))?.state === 'running') return 'running';
  for (let tries = 0; tries < MAX_TRIES; tries++) {
    const entry = await store.get(call);
    if (entry?.state !== 'completed') return entry?.state === 'running' ? 'running' : 'nothing';
    const stored = store.decode(call, entry);
    const { record } = stored;
    const erased = { ...stored, record: { ...withoutResult(record), isProvisional: false } };
    // A "done" mark gets a new token too, since its attempt may still write a result over it.
    if (await store.replaceRecord(call, entry, erased, { token: newToken() })) {
      return record.kind === 'done' ? 'nothing' : 'erased';
    }
  }
  return 'running';
}

/** `none` if the key has no result, and none on its way. Undefined if its work is running or its record is unreadable. */
function readResult(store: StoreClient, call: Call): Promise<StoredRecord | 'none' | undefined> {
  return unlessUnreadable(async () => {
    const entry = await store.get(call);
    if (entry?.state !== 'completed') return entry?.state === 'running' ? undefined : 'none';
    const stored = store.decode(call, entry);
    return stored.record.kind === 'done' && !stored.record.isProvisional ? 'none' : stored;
  });
}
