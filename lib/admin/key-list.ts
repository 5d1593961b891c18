import type { Call } from '../engine/call.js';
import { storeNameOf, type KeyState, type StoredKey } from '../engine/store.js';
import { misuse } from '../errors.js';
import { isHeld } from '../follow-ups/entries.js';
import {
  createKeyFilter,
  parseStoreKey,
  refOf,
  subKeyOf,
  type KeyParts,
} from '../identity/store-key.js';
import type { ListOptions } from '../options/options.js';
import type { ProtectedHandler, Runtime } from '../runtime.js';
import { readOutbox } from './follow-up-list.js';
import { prefixesOf, Scan } from './scan.js';

/** One key, as `list` gives it. */
export interface ListedKey {
  /**
   * Addresses the key with `from: 'ref'`. It is safe in a URL, and holds the tenant and the scope only as hashes.
   * Fastify limits a path parameter to 100 characters, and a ref may be longer, so send it in the query there.
   */
  readonly ref: string;
  /** The key, or its hash under `hashKey`. Missing if it was so long that the store has only a hash. */
  readonly key?: string;
  /** Empty for a key that a route took from its header. Missing where `key` is. */
  readonly process?: string;
  /** Of a mutation: the field's name, or for a key from the header its alias. */
  readonly field?: string;
  /** `failed`: its handler threw after a step had started, or it is past its point of no return, and nothing has finished it. */
  readonly state: KeyState | 'failed';
  /** For a key that is kept until it is settled, the latest date that there is. */
  readonly expiresAt: Date;
}

const NEVER = 8.64e15;

const SHORTENED_KEY_WARNING =
  'list() left out a key that is so long that the store has only its hash, which shows no tenant, scope ' +
  'or process. To see it, filter by state alone.';

/** Asks for one page at a time, and only when the last has been used up. */
export async function* listKeys(runtime: Runtime, options: ListOptions): AsyncGenerator<ListedKey> {
  const { store, handlers, log } = runtime;
  const filter = createKeyFilter(options);
  if (!options.from) warningsOfHeaderKeys(handlers, options.process).forEach(log.warnOnce);
  if (!store.list) throw misuse(`${storeNameOf(store)} cannot list its keys: it has no list().`);
  const scan = new Scan(runtime);
  const wants = (state: ListedKey['state']): boolean => (options.state ?? state) === state;

  // Work past its point of no return is known by its undos, which outlast its key.
  const held = new Set<string>();
  for await (const row of readOutbox(runtime)) if (isHeld(row)) held.add(row.key);
  for (const storeKey of held) {
    const parts = parseStoreKey(storeKey) ?? {};
    if (!filter.matches(parts)) continue;
    const isRetried = (await runtime.storeClient.get(scan.callFor(storeKey)))?.state === 'running';
    const state = isRetried ? 'running' : 'failed';
    if (wants(state)) yield toListedKey(storeKey, parts, state, NEVER);
  }

  const describe = async (stored: StoredKey, readAt: number): Promise<ListedKey | undefined> => {
    const mayBeFailed = wants('failed') && stored.state === 'completed';
    const place = (wants(stored.state) || mayBeFailed) && (await scan.locate(stored));
    if (!place || held.has(place.callKey)) return undefined;
    const { kind, callKey, parts } = place;
    // A failed key is absent, so its first slot stands for it.
    if (kind !== 'call' && stored.key !== subKeyOf(callKey, 'slot', '0')) return undefined;
    const state = kind === 'call' ? stored.state : 'failed';
    if (!wants(state)) return undefined;
    if (!filter.matches(parts)) {
      if (parts.key === undefined) log.warnOnce(SHORTENED_KEY_WARNING);
      return undefined;
    }
    if (state === 'failed' && (await scan.has(callKey))) return undefined;
    return toListedKey(callKey, parts, state, readAt + stored.timeLeft);
  };
  const prefixes = wants('failed') ? prefixesOf(filter) : [filter.prefix];
  for await (const listed of scan.map(prefixes, describe)) if (listed) yield listed;
}

function toListedKey(
  storeKey: string,
  { key, process, field }: KeyParts,
  state: ListedKey['state'],
  expiresAt: number,
): ListedKey {
  return {
    ref: refOf(storeKey),
    ...(key !== undefined && { key, process }),
    ...(field !== undefined && { field }),
    state,
    expiresAt: new Date(expiresAt),
  };
}

/** An event's store key may end in its context, which whoever looks it up by its key does not know. */
export async function findEventKey(runtime: Runtime, call: Call): Promise<Call> {
  const { store, storeClient, eventProcesses } = runtime;
  const mayHaveContext = call.policy.enabled && eventProcesses.has(call.origin.process);
  if (!mayHaveContext || !store.list || (await storeClient.get(call))) return call;
  const found = new Set<string>();
  const scan = new Scan(runtime);
  // A failed key is left only in those of its steps.
  for await (const place of scan.map([`${call.storeKey}:for:`], (each) => scan.locate(each))) {
    if (place) found.add(place.callKey);
  }
  const [storeKey = call.storeKey, other] = found;
  if (other === undefined) return { ...call, storeKey };
  throw misuse(
    `This key of ${call.origin.process} stands for several events, with different patterns or tenants. ` +
      "Take the ref of one from list(), and pass it with from: 'ref'.",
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
