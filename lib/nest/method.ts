// A provider's method, which the app or a queue library calls. No interceptor protects it, so its wrapper does.
import type { Call } from '../engine/call.js';
import { Enclosure, type Verdict } from '../engine/enclosure.js';
import type { Execution } from '../engine/execution.js';
import { runFunction, singleValue } from '../engine/operation.js';
import { refuse } from '../errors.js';
import { buildKeylessCall } from '../follow-ups/keyless.js';
import { readJob } from '../messaging/consumers/bullmq.js';
import { deliver } from '../messaging/delivery.js';
import type { ConsumerInput } from '../messaging/message-call.js';
import { buildMessageCall, type KeySource } from '../messaging/message-key.js';
import type { DeliveryResult } from '../messaging/try.js';
import { attemptIndexOf } from './discovery/declarations.js';
import type { Handler } from './discovery/handler.js';
import type { HandlerRegistry } from './discovery/registry.js';
import { classifyFailure } from './exceptions.js';
import { methodEntries, type MethodEntry } from './method-entry.js';

type BoundMethod = (...args: unknown[]) => unknown;

/** Calls the method once per key. If a queue library has called it, the answer settles the message. */
export async function callMethod(
  { providers }: HandlerRegistry,
  handler: Handler,
  method: BoundMethod,
  args: unknown[],
): Promise<unknown> {
  const { runtime, name, settings, member, consumer } = handler;
  const entry = findEntry(handler);
  const decorated = DecoratedCall.enter(handler, entry, args);
  const { delivered = args } = decorated ?? entry ?? {};
  const attemptIndex = attemptIndexOf(member);
  const ownArgs = args.filter((_, index) => index !== attemptIndex);

  let enclosure: Enclosure | undefined;
  const buildCall = async (source: KeySource, input: ConsumerInput): Promise<Call | undefined> => {
    const call = await buildMessageCall(handler, source, { ...input, ...readJob(args) });
    // `transactional: false` says that the effect is elsewhere, where the decorators cannot undo it.
    if (!call || !decorated || settings.transactional === false) return call;
    enclosure = await decorated.openEnclosure(call.storeKey);
    return { ...call, enclosure };
  };
  const invoke = async (execution: Execution): Promise<unknown> => {
    const allArgs = [...args];
    if (attemptIndex !== undefined) allArgs[attemptIndex] = execution.attempt;
    // A call that the method makes of itself is no delivery.
    const value = await (entry?.delivered
      ? methodEntries.run(undefined, method, ...allArgs)
      : method(...allArgs));
    // Only now, since a decorator that has timed out has not undone the work.
    if (enclosure) execution.encloseIn(enclosure);
    return value;
  };
  const run = (execution: Execution): Promise<unknown[]> =>
    runFunction(name, execution, () => invoke(execution));

  const warn = (advice: string): void => handler.log.warnOnce(`${name} ${advice}`);
  const message = consumer?.describe(delivered, { providers, warn });
  if (!consumer || !message) {
    let call: Call | undefined;
    try {
      const input = { kind: 'direct', inputs: args, whole: ownArgs } as const;
      call = (await buildCall({ payload: args[0] }, input)) ?? (await buildKeylessCall(handler));
      return singleValue((await runtime.engine.runOnce(call, { name, settings, run })).value);
    } catch (error) {
      runtime.hub.refused(error, handler.origin, call);
      throw error;
    }
  }

  const result = await deliver(runtime, handler, message, {
    isEvent: consumer.isEvent,
    call: () =>
      buildCall(message, {
        kind: consumer.isRequest ? 'request' : 'event',
        inputs: args,
        pathStart: message.pathStart,
        // Parameter decorators have already picked what matters.
        whole: delivered === args ? (message.content ?? ownArgs) : ownArgs,
        former: message.former,
        payloads: message.payloads ?? [message.payload],
        pattern: message.pattern,
      }),
    handle: run,
  });
  const answer = (ended: DeliveryResult): unknown =>
    message.answer(ended, () => runtime.sleeper.sleep(settings.retryAfter));
  if (!('execution' in result)) return answer(result);
  // The message has no key.
  try {
    return await invoke(result.execution);
  } catch (error) {
    return answer({ outcome: 'failed', error });
  }
}

/**
 * One call of the decorators above `@Idempotent()`. They are part of the work, so its key waits for them. The
 * claim is still made below them, since one may check the caller's rights, or set the tenant.
 */
export class DecoratedCall implements MethodEntry {
  /** The calls whose decorators have yet to reach the method. */
  private static readonly waiting = new Set<DecoratedCall>();
  /** By store key, since a decorator may call the method several times. */
  private readonly enclosures = new Map<string, Enclosure>();
  private hasEnded = false;

  private constructor(
    readonly handler: Handler,
    readonly args: unknown[],
    readonly delivered: unknown[] | undefined,
  ) {}

  /** For the wrapper above the decorators. */
  static async run(handler: Handler, decorators: BoundMethod, args: unknown[]): Promise<unknown> {
    const call = new DecoratedCall(handler, args, findEntry(handler)?.delivered);
    this.waiting.add(call);
    let value: unknown;
    try {
      value = await methodEntries.run(call, decorators, ...args);
    } catch (error) {
      // A timeout may have rolled the work back, or only stopped waiting for its commit.
      await call.end(classifyFailure(error) === 'timeout' ? 'unknown' : 'undone');
      throw error;
    }
    if (await call.end('stands')) return value;
    throw refuse.claimLost(handler.settings.retryAfter);
  }

  /** For the wrapper below the decorators: finds the call that has reached it, if that is certain. */
  static enter(
    handler: Handler,
    entry: MethodEntry | undefined,
    args: unknown[],
  ): DecoratedCall | undefined {
    const { waiting } = this;
    const current = entry instanceof DecoratedCall && !entry.hasEnded ? entry : undefined;
    if (current && waiting.delete(current)) return current;

    // Either the decorators try again, or one of them queues calls, and starts the next in this one's context.
    const queued = [...waiting].filter((call) => call.handler === handler);
    if (queued.length === 0) return current;
    const found = [...queued, current].find((call) =>
      call?.args.every((arg, index) => arg === args[index]),
    );
    if (found) waiting.delete(found);
    return found;
  }

  async openEnclosure(storeKey: string): Promise<Enclosure> {
    const earlier = this.enclosures.get(storeKey);
    if (earlier && !earlier.isAwaited) return earlier;
    const enclosure = new Enclosure();
    this.enclosures.set(storeKey, enclosure);
    if (this.hasEnded) void enclosure.end('stands');
    // The decorators try again although the last try succeeded, so something above it has failed.
    await earlier?.end('undone');
    return enclosure;
  }

  /** Resolves to false if another attempt now owns one of the keys. */
  private async end(verdict: Verdict): Promise<boolean> {
    this.hasEnded = true;
    DecoratedCall.waiting.delete(this);
    const endings = Array.from(this.enclosures.values(), (each) => each.end(verdict));
    return (await Promise.all(endings)).every(Boolean);
  }
}

function findEntry(handler: Handler): MethodEntry | undefined {
  const entry = methodEntries.getStore();
  return entry?.handler === handler ? entry : undefined;
}
