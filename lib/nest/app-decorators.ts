// The decorators above `@Idempotent()` on a provider's method are part of its work, so its key waits for them.
// The claim is still made below them, since one may check the caller's rights, or set the tenant.
import { AsyncLocalStorage } from 'node:async_hooks';
import { Enclosure, type Verdict } from '../core/engine/enclosure.js';
import { refuse } from '../core/errors.js';
import type { MaybeAsync } from '../core/maybe-async.js';
import { failureOf } from './app-interceptors.js';
import type { Handler } from './discovery/handler.js';

/** One call of those decorators. It has an enclosure once they have called the method. */
interface Decorated {
  readonly handler: Handler;
  readonly args: unknown[];
  enclosure?: Enclosure;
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
    return (await call.enclosure?.end(verdict)) ?? true;
  };
  running.add(call);
  let value: unknown;
  try {
    value = await current.run(call, method, ...args);
  } catch (error) {
    await end(failureOf(error) === 'timeout' ? 'stands' : 'undone');
    throw error;
  }
  if (await end('stands')) return value;
  throw refuse.claimLost(handler.settings.retryAfter);
}

/** Gives the enclosure of the decorators that are calling the method now, if there are any. */
export function enterDecorated(
  handler: Handler,
  args: unknown[],
): MaybeAsync<Enclosure | undefined> {
  const own = current.getStore();
  const isOpen = own?.handler === handler && running.has(own);
  const isThis = (call: Decorated): boolean =>
    call.handler === handler && call.args.every((arg, index) => arg === args[index]);
  // A decorator that queues calls may start one in the context of another.
  const fresh =
    isOpen && !own.enclosure ? own : [...running].find((call) => !call.enclosure && isThis(call));
  if (fresh) return (fresh.enclosure = new Enclosure());
  if (!isOpen || !isThis(own)) return undefined;
  // A decorator tries again. If the last try had succeeded, something above it has failed.
  const earlier = own.enclosure;
  const enclosure = (own.enclosure = new Enclosure());
  return earlier?.end('undone').then(() => enclosure);
}
