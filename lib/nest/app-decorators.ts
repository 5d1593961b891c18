// The decorators above `@Idempotent()` on a provider's method are part of its work, so its key waits for them.
// The claim is still made below them, since one may check the caller's rights, or set the tenant.
import { AsyncLocalStorage } from 'node:async_hooks';
import type { Call } from '../engine/call.js';
import { Enclosure, type Verdict } from '../engine/enclosure.js';
import { refuse } from '../errors.js';
import { failureOf } from './app-interceptors.js';
import type { Handler } from './discovery/handler.js';

/** One call of those decorators. Once they have called the method, it has an enclosure for each store key. */
interface Decorated {
  readonly handler: Handler;
  readonly args: unknown[];
  enclosures?: Map<string, Enclosure>;
}

/** Started only for a method that has such decorators. */
const current = new AsyncLocalStorage<Decorated>();
const running = new Set<Decorated>();

export async function callDecorators(
  handler: Handler,
  method: (...args: unknown[]) => unknown,
  args: unknown[],
): Promise<unknown> {
  const call: Decorated = { handler, args };
  const end = async (verdict: Verdict): Promise<boolean> => {
    running.delete(call);
    const endings = Array.from(call.enclosures?.values() ?? [], (each) => each.end(verdict));
    return (await Promise.all(endings)).every(Boolean);
  };
  running.add(call);
  let value: unknown;
  try {
    value = await current.run(call, method, ...args);
  } catch (error) {
    // A timeout may have rolled the work back, or only stopped waiting for its commit.
    await end(failureOf(error) === 'timeout' ? 'unknown' : 'undone');
    throw error;
  }
  if (await end('stands')) return value;
  throw refuse.claimLost(handler.settings.retryAfter);
}

/** If decorators are calling the method now, gives the function that makes their enclosure for a key. */
export function enterDecorated(
  handler: Handler,
  args: unknown[],
): ((call: Call) => Promise<Enclosure>) | undefined {
  // `transactional: false` says that the effect is elsewhere, where they cannot undo it.
  const decorated = handler.settings.transactional !== false && callerOf(handler, args);
  if (!decorated) return undefined;
  const enclosures = (decorated.enclosures ??= new Map<string, Enclosure>());
  return async ({ storeKey }) => {
    const earlier = enclosures.get(storeKey);
    if (earlier && !earlier.isAwaited) return earlier;
    const enclosure = new Enclosure();
    enclosures.set(storeKey, enclosure);
    if (!running.has(decorated)) void enclosure.end('stands');
    // They try again although the last try succeeded, so something above it has failed.
    await earlier?.end('undone');
    return enclosure;
  };
}

/** A decorator that queues calls may start one in the context of another, so then the arguments decide. */
function callerOf(handler: Handler, args: unknown[]): Decorated | undefined {
  const found = current.getStore();
  const own = found?.handler === handler && running.has(found) ? found : undefined;
  if (own && !own.enclosures) return own;
  const waiting = [...running].filter((call) => call.handler === handler && !call.enclosures);
  const candidates = own ? [...waiting, own] : waiting;
  const same = candidates.find((call) => call.args.every((arg, at) => arg === args[at]));
  return same ?? (waiting.length === 0 ? own : undefined);
}
