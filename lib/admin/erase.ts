import type { Call } from '../engine/call.js';
import { withoutResult, type StoredRecord } from '../engine/record.js';
import { newToken, storeNameOf, type StoredKey } from '../engine/store.js';
import type { StoreClient } from '../engine/store-client.js';
import { misuse } from '../errors.js';
import { hasTenantEntry } from '../identity/context.js';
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
   * you gave a `tenant` and they were stored without the `tenant` option. Erase those by `scope` alone.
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
  if (![owner.scope, owner.tenant].some((id) => id !== undefined && id !== false)) {
    throw misuse('erase() needs the id of a scope or a tenant, as in erase({ scope: user.id }).');
  }
  const counts = { erased: 0, running: 0, unreadable: 0, unknownOwner: 0, followUps: 0 };
  if (!configuration.snapshot.enabled) return counts;
  const missing = (['list', 'replaceRecord'] as const).filter((name) => !store[name]);
  if (missing.length > 0) {
    throw misuse(`${storeNameOf(store)} cannot erase: it has no ${missing.join('() and no ')}().`);
  }

  // With no tenant option, an id such as request.user.orgId is only hashed into the context.
  const withNoTenant =
    owner.tenant && !configuration.snapshot.tenant
      ? createKeyFilter({ ...owner, tenant: false })
      : undefined;
  const scan = new Scan(runtime);
  const visit = async (stored: StoredKey): Promise<Outcome> => {
    const place = await scan.locate(stored);
    // A slot holds only the name of a step.
    if (!place || place.kind === 'slot') return 'nothing';
    const call = scan.callFor(stored.key);
    const parts = place.parts.key === undefined ? await readOwner(storeClient, call) : place.parts;
    if (parts === undefined) return 'unknownOwner';
    if (parts === 'empty') return 'nothing';
    if (withNoTenant?.matches(parts) && (await hasTenantsResult(storeClient, call))) {
      return 'unknownOwner';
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
    const parts = parseStoreKey(key);
    if (hasData && (parts?.key === undefined || filter.matches(parts))) counts.followUps++;
  }
  // Not an error, since handlers, service calls or another app may have given their keys a tenant.
  if (withNoTenant && counts.erased === 0) {
    runtime.log.warnOnce(
      'erase() was given a tenant and erased nothing, and the module has no tenant option. Only that option stores ' +
        'keys under a tenant, and an id such as request.user.orgId does not. Without it, erase by scope alone.',
    );
  }
  return counts;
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

/** Whether the key holds a result that was stored for some tenant, though not under its id. */
async function hasTenantsResult(store: StoreClient, call: Call): Promise<boolean> {
  const stored = await readRecord(store, call);
  if (typeof stored !== 'object') return false;
  return stored.record.kind !== 'done' && hasTenantEntry(stored.context);
}

/** Of a shortened key. It is `empty` if it is known to hold no result, and to have none on its way. */
async function readOwner(store: StoreClient, call: Call): Promise<KeyParts | 'empty' | undefined> {
  const stored = await readRecord(store, call);
  if (typeof stored !== 'object') return stored;
  const { record, context } = stored;
  return record.kind === 'done' && !record.isProvisional ? 'empty' : findOwner(context);
}

/** Undefined if the key's work is still running, or if this instance cannot read its record. */
function readRecord(store: StoreClient, call: Call): Promise<StoredRecord | 'empty' | undefined> {
  return unlessUnreadable(async () => {
    const entry = await store.get(call);
    if (entry?.state === 'completed') return store.decode(call, entry);
    return entry?.state === 'running' ? undefined : 'empty';
  });
}
