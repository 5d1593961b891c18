import type { Call, Policy } from '../engine/call.js';
import type { StoredKey } from '../engine/store.js';
import { StoreTimeout } from '../engine/store-limiter.js';
import { IdempotencyError, refuse } from '../errors.js';
import {
  isBareHash,
  placeOf,
  SHORTENED,
  type KeyFilter,
  type KeyPlace,
} from '../identity/store-key.js';
import type { ConfigSnapshot } from '../options/snapshot.js';
import type { Runtime } from '../runtime.js';
import { withTimeout } from '../time.js';
import { unlessUnreadable } from './step-index.js';

/** How many keys are worked on together. Few, so that requests do not queue behind them. */
const AT_ONCE = 16;

/** Where the filter's keys and their steps are. One that was shortened has lost its tenant's prefix. */
export function prefixesOf({ prefix }: KeyFilter): string[] {
  return prefix ? [prefix, SHORTENED] : [prefix];
}

/** One walk through the store's keys, with those of steps and slots. It holds one page at a time. */
export class Scan {
  private readonly policy: Policy;
  private keysOnPage = new Set<string>();

  constructor(private readonly runtime: Runtime) {
    this.policy = runtime.configuration.resolveCall('lookup', {});
  }

  /** Gives what `visit` makes of each key. `readAt` is when its page was read. */
  async *map<T>(
    prefixes: readonly string[],
    visit: (stored: StoredKey, readAt: number) => Promise<T>,
  ): AsyncGenerator<T> {
    const { store, configuration } = this.runtime;
    if (!store.list) return;
    for (const prefix of prefixes) {
      for await (const page of inTime(store.list(prefix), configuration.snapshot)) {
        const readAt = Date.now();
        this.keysOnPage = new Set(page.map(({ key }) => key));
        for (let at = 0; at < page.length; at += AT_ONCE) {
          yield* await Promise.all(page.slice(at, at + AT_ONCE).map((each) => visit(each, readAt)));
        }
      }
    }
  }

  /** It reads the store only for a bare hash. One whose record does not say otherwise is taken for a call's key. */
  async locate({ key, state }: StoredKey): Promise<KeyPlace | undefined> {
    if (state !== 'completed' || !isBareHash(key)) return placeOf(key);
    const { storeClient } = this.runtime;
    const call = this.callFor(key);
    const context = await unlessUnreadable(async () => {
      const entry = await storeClient.get(call);
      return entry?.state === 'completed' ? storeClient.decode(call, entry).context : undefined;
    });
    return placeOf(key, context);
  }

  /** Most stores list a key beside its slots, which saves the read. */
  async has(storeKey: string): Promise<boolean> {
    if (this.keysOnPage.has(storeKey)) return true;
    const isAbsent = async (): Promise<boolean> =>
      !(await this.runtime.storeClient.get(this.callFor(storeKey)));
    return !(await unlessUnreadable(isAbsent));
  }

  /** Quiet, since whoever began the walk is told of a failure. */
  callFor(storeKey: string): Call {
    const origin = { source: 'service', process: 'default' } as const;
    return { key: '', storeKey, fingerprint: '', policy: this.policy, origin, isQuiet: true };
  }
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
