import type { Call } from '../engine/call.js';
import { storeNameOf, type KeyState, type StoredKey } from '../engine/store.js';
import { withTimeout } from '../time.js';
import { StoreTimeout } from '../engine/store-limiter.js';
import { IdempotencyError, misuse, refuse } from '../errors.js';
import { createKeyFilter, parseStoreKey, refOf } from '../identity/store-key.js';
import type { ConfigSnapshot } from '../options/snapshot.js';
import type { ListOptions } from '../options/options.js';
import type { ProtectedHandler, Runtime } from '../runtime.js';

/** One key, as `list` gives it. */
export interface ListedKey {
  /** Addresses the key with `from: 'ref'`. It is safe in a URL, and holds the tenant and the scope only as hashes. */
  readonly ref: string;
  /** The key, or its hash under `hashKey`. Missing if it was so long that the store has only a hash. */
  readonly key?: string;
  /** Empty for a key that a route took from its header. Missing where `key` is. */
  readonly process?: string;
  /** Of a mutation: the field's name, or for a key from the header its alias. */
  readonly field?: string;
  readonly state: KeyState;
  readonly expiresAt: Date;
}

const SHORTENED_KEY_WARNING =
  'list() left out a key that is so long that the store has only its hash, which shows no tenant, scope ' +
  'or process. To see it, filter by state alone.';

/** Asks for one page at a time, and only when the last has been used up. */
export async function* listKeys(
  { store, configuration, handlers, log }: Runtime,
  options: ListOptions,
): AsyncGenerator<ListedKey> {
  const filter = createKeyFilter(options);
  if (!options.from) warningsOfHeaderKeys(handlers, options.process).forEach(log.warnOnce);
  if (!store.list) throw misuse(`${storeNameOf(store)} cannot list its keys: it has no list().`);

  for await (const page of inTime(store.list(filter.prefix), configuration.snapshot)) {
    const readAt = Date.now();
    for (const { key: storeKey, state, timeLeft } of page) {
      const parts = (options.state ?? state) === state && parseStoreKey(storeKey);
      if (!parts) continue;
      const { key, process, field } = parts;
      if (!filter.matches(parts)) {
        if (key === undefined) log.warnOnce(SHORTENED_KEY_WARNING);
        continue;
      }
      yield {
        ref: refOf(storeKey),
        ...(key !== undefined && { key, process }),
        ...(field !== undefined && { field }),
        state,
        expiresAt: new Date(readAt + timeLeft),
      };
    }
  }
}

/** An event's store key may end in its context, which whoever looks it up by its key does not know. */
export async function findEventKey(runtime: Runtime, call: Call): Promise<Call> {
  const { store, storeClient, configuration, eventProcesses } = runtime;
  const mayHaveContext = call.policy.enabled && eventProcesses.has(call.origin.process);
  if (!mayHaveContext || !store.list || (await storeClient.get(call))) return call;
  const found = new Set<string>();
  for await (const page of inTime(store.list(`${call.storeKey}:for:`), configuration.snapshot)) {
    // A key whose handler threw is left only in those of its steps.
    for (const { key } of page) found.add(key.split(/:(?:step|slot):[^:]+$/, 1).join());
  }
  const [storeKey = call.storeKey, other] = found;
  if (other === undefined) return { ...call, storeKey };
  throw misuse(
    `This key of ${call.origin.process} stands for several events, of other patterns or tenants. Take the ref of one from list().`,
  );
}

/** Otherwise the list would be empty, and look as if nothing were wrong. */
function warningsOfHeaderKeys(handlers: ProtectedHandler[], wanted?: string): string[] {
  return handlers
    .filter(
      ({ source, process, config }) => source === 'http' && process === wanted && config.header,
    )
    .map(
      ({ name }) =>
        `list() by process misses the keys that ${name} took from its header, which belong to no process. ` +
        "List those with from: 'header'.",
    );
}

/** Not through the limiter: a listing that fails says little of the store, and must not hold back requests. */
async function* inTime(
  listing: AsyncIterable<readonly StoredKey[]>,
  { storeTimeout, retryAfter }: ConfigSnapshot,
): AsyncGenerator<readonly StoredKey[]> {
  const pages = listing[Symbol.asyncIterator]();
  const nextPage = (): Promise<IteratorResult<readonly StoredKey[]>> => {
    const page = pages.next();
    return withTimeout(page, storeTimeout, () => new StoreTimeout(storeTimeout, page));
  };
  try {
    for (let page = await nextPage(); !page.done; page = await nextPage()) yield page.value;
  } catch (error) {
    throw error instanceof IdempotencyError ? error : refuse.storeUnavailable(retryAfter, error);
  } finally {
    // Not awaited, since it waits for a page that has timed out.
    pages.return?.().catch(() => undefined);
  }
}
