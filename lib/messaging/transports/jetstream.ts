// Checked against @nestjs-plugins/nestjs-nats-jetstream-transport 2.2, and the nats 2.29 that it uses.
//
// Without `manualAck`, an event is acknowledged when its handler has ended, even if that has thrown. At its last
// delivery under `maxDeliver`, and under `ackPolicy` 'None' or 'All', it counts as one that nothing redelivers. A shutdown
// runs such events after the connection has closed, so under 'All' one may be sent again, and run twice.
import { isObservable, lastValueFrom } from 'rxjs';
import type { MessageRetryQueue } from '../../engine/message-retry-queue.js';
import { SHUTDOWN_GRACE } from '../../engine/shutdown.js';
import { settlesWithin } from '../../time.js';
import type { Acknowledger, DeliveryContext, Redelivery } from '../message.js';
import { combine, PendingHandlers, repeatWhileWaiting } from '../waiting.js';
import { ManualAck, type Settlement } from './manual-ack.js';
import { describeDeliveredOnce, type Transport } from './transport.js';

interface NatsMessage {
  readonly subject?: string;
  readonly headers?: Iterable<[string, string[]]> & { get(name: string): string };
  /** Only a request has it. */
  readonly respond?: unknown;
}

interface StreamMessage extends NatsMessage, Record<AckMethod, (...args: unknown[]) => unknown> {
  readonly seq: number;
  /** In spite of its name, the count includes the first delivery. */
  readonly info: { readonly redeliveryCount: number };
  working(): void;
}

type AckMethod = keyof typeof ACK_METHODS;
type EventHandler = (data: unknown, context: { message: StreamMessage }) => Promise<unknown>;

/** As the app gives them. */
export interface ConsumerOptions {
  readonly manualAck?: boolean;
  readonly ackPolicy?: 'Explicit' | 'All' | 'None';
  /** Milliseconds. */
  readonly ackWait?: number;
  readonly maxDeliver?: number;
}

/** As the broker has it. A durable consumer that exists keeps its own, whatever the app's options say. */
export interface ConsumerConfig {
  readonly ack_policy?: string;
  /** Nanoseconds. */
  readonly ack_wait?: number;
  readonly max_deliver?: number;
}

/** What a `SubjectQueue` needs of an event. */
interface QueuedEvent {
  /** The broker may never send this event again. */
  readonly isLastCopy: boolean;
  /** Milliseconds after which the broker takes it back. */
  readonly ackWait: number;
  /** Tells the broker that it is still in progress, which starts `ackWait` over. */
  sendProgress(): void;
  run(): Promise<void>;
}

interface StreamEvent extends QueuedEvent {
  readonly queue: SubjectQueue;
  readonly manualAck: ManualAck;
  readonly handlerCount: number;
  readonly pending: PendingHandlers;
  /** Under `ackPolicy: 'All'`, the ack of any later event acknowledges this one too, even after a restart. */
  readonly isAckCumulative: boolean;
}

const ACK_METHODS = { ack: 'ack', ackAck: 'ack', nak: 'requeue', term: 'dead-letter' } as const;
const DEFAULT_ACK_WAIT = 30_000;

/** By the raw message. */
const events = new WeakMap<object, StreamEvent>();

/** Its events come from a stream, and its requests over core NATS. */
export const jetStream: Transport<{ message?: NatsMessage }> = {
  recognizes: ({ message }) => events.has(message as object) || isRequest(message),
  describe(received) {
    const raw = received.context.message as StreamMessage;
    const message = {
      ...describeDeliveredOnce(received, () => raw.headers ?? []),
      pattern: raw.subject,
      messageId: () => raw.headers?.get('Nats-Msg-Id') || undefined,
    };
    const event = events.get(raw);
    if (!event) return message;
    return {
      ...message,
      // A getter, since another handler may ack the event while this one is held.
      get redelivery(): Redelivery {
        return event.isLastCopy || event.manualAck.isGone ? 'never' : 'counted';
      },
      place: `subject ${raw.subject}, sequence ${raw.seq}`,
      createAcknowledger: (delivery) =>
        combine(
          keepPlaceWhileWaiting(event, delivery),
          event.pending.add(delivery.caller),
          event.manualAck.join(event.handlerCount, delivery),
        ),
    };
  },
};

function isRequest(message: NatsMessage | undefined): boolean {
  return typeof message?.subject === 'string' && typeof message.respond === 'function';
}

/** Until the handler starts, the broker does not take the event back, and no later event overtakes it. */
function keepPlaceWhileWaiting(event: StreamEvent, delivery: DeliveryContext): Acknowledger {
  const interval = event.ackWait / 3;
  const progress = repeatWhileWaiting(interval, () => {
    event.sendProgress();
    return interval;
  });
  const unblock = event.queue.block(delivery.retryQueue);
  return combine(progress, {
    // The attempt that has the key may hang, and the order is lost anyway. But a later ack must not cover this event.
    noteKeyInUse: event.isAckCumulative ? undefined : unblock,
    start(): void {
      unblock();
      if (delivery.hasWaited()) event.sendProgress();
    },
    finish: unblock,
  });
}

/** Wraps what the transport calls for each event of one subject. `handle` calls all of the subject's handlers. */
export function queueEvents(
  handle: EventHandler,
  handlerCount: number,
  report: (error: unknown) => void,
  getConfig: () => ConsumerConfig | undefined,
  options: ConsumerOptions = {},
): { receive: EventHandler; queue: SubjectQueue } {
  const queue = new SubjectQueue();
  // It returns at once. If the transport waited for it, the transport would fail at a shutdown.
  const receive: EventHandler = (data, context) => {
    const { message } = context;
    // There is no config if a subclass of the transport subscribes in a way of its own.
    const config = getConfig() ?? toConfig(options);
    const { ack_policy: ackPolicy, ack_wait = 0, max_deliver: maxDeliver = 0 } = config;
    const needsAck = ackPolicy !== 'none';
    const isAckCumulative = ackPolicy === 'all';
    const isLastDelivery = (): boolean =>
      maxDeliver > 0 && message.info.redeliveryCount >= maxDeliver;

    const manualAck = interceptAcks(message);
    // Without `manualAck` the transport acks as soon as this returns, so we take that ack over.
    const autoAck = needsAck && !options.manualAck ? message.ack : undefined;
    if (autoAck) message.ack = (): void => undefined;

    const event: StreamEvent = {
      queue,
      manualAck,
      handlerCount,
      pending: new PendingHandlers(),
      isAckCumulative,
      isLastCopy: !needsAck || isAckCumulative || isLastDelivery(),
      // With no acks, the broker's `ack_wait` means nothing. An ordered consumer's is 22 hours.
      ackWait: (needsAck ? ack_wait / 1e6 : options.ackWait) || DEFAULT_ACK_WAIT,
      sendProgress(): void {
        try {
          if (needsAck) message.working();
        } catch {
          // The connection has closed, so the broker has taken the event back.
        }
      },
      async run(): Promise<void> {
        try {
          const result = await handle(data, context);
          // An exception filter has seen the stream's error.
          if (isObservable(result)) await lastValueFrom(result).catch(() => undefined);
        } catch (error) {
          // As the transport would.
          report(error);
          message.term();
        }
        await event.pending.wait();
        autoAck?.();
        // A delayed nak must be sent before the next event's ack, which would cover this one.
        if (isAckCumulative) await manualAck.sending;
      },
    };
    events.set(message, event);
    queue.add(event);
    return Promise.resolve();
  };
  return { receive, queue };
}

function toConfig({ ackPolicy, ackWait = 0, maxDeliver }: ConsumerOptions): ConsumerConfig {
  return { ack_policy: ackPolicy?.toLowerCase(), ack_wait: ackWait * 1e6, max_deliver: maxDeliver };
}

/** Sends each call that would settle the message through the `ManualAck` that it returns. */
function interceptAcks(message: StreamMessage): ManualAck {
  const methods = Object.keys(ACK_METHODS) as AckMethod[];
  const real = Object.fromEntries(methods.map((name) => [name, message[name].bind(message)]));
  // The broker sends a failed event again by itself, after the `ackWait` that the app has chosen.
  const senders = { ack: real.ack, requeue: real.nak, 'dead-letter': real.term, retry: undefined };
  const settle = (settlement: Settlement): void => void senders[settlement]?.();
  const manualAck = new ManualAck(settle);
  for (const name of methods) {
    message[name] = (...args): unknown => {
      let reply: unknown;
      manualAck.request({
        settlement: ACK_METHODS[name],
        send: (instead) => (instead ? settle(instead) : void (reply = real[name]?.(...args))),
      });
      // A deferred `ackAck` resolves to false at once. It waits for the commit, which waits for the handler.
      return name === 'ackAck' ? Promise.resolve(reply ?? false) : undefined;
    };
  }
  return manualAck;
}

/**
 * Runs a subject's events one at a time and in order. The transport does so itself, but it does not wait for the
 * Observable that an interceptor makes of a handler. While events wait here, the broker is told that they are in progress.
 */
export class SubjectQueue {
  isClosed = false;
  private waiting: QueuedEvent[] = [];
  private readonly runningLastCopies = new Set<Promise<void>>();
  /** One entry for each protected handler that has yet to start. */
  private readonly blockers = new Set<object>();
  private retryQueue?: MessageRetryQueue;
  private runningSince = 0;
  private draining?: Promise<void>;

  add(event: QueuedEvent): void {
    if (this.isClosed && !event.isLastCopy) return;
    if (this.draining) this.waiting.push(event);
    else this.draining = this.drain(event);
  }

  /** Stops the current event's clock, so that the next does not start, until the returned function is called. */
  block(retryQueue: MessageRetryQueue): () => void {
    const blocker = {};
    this.retryQueue = retryQueue;
    this.blockers.add(blocker);
    return () => {
      if (this.blockers.delete(blocker)) this.runningSince = performance.now();
    };
  }

  /** Leaves to the broker what it will send again, and runs the rest once no more can come. */
  async close(disconnected: Promise<unknown>): Promise<void> {
    this.isClosed = true;
    this.waiting = this.waiting.filter(({ isLastCopy }) => isLastCopy);
    await Promise.allSettled([disconnected]);
    if (this.waiting.length + this.runningLastCopies.size === 0) return;
    const finished = this.finishLastCopies();
    await (this.retryQueue?.stopHoldingUntil(finished) ?? finished);
  }

  /** In order while there is time, and then all at once, since to lose them would be worse. */
  private async finishLastCopies(): Promise<void> {
    if (this.draining) await settlesWithin(this.draining, SHUTDOWN_GRACE / 2);
    for (const event of this.waiting.splice(0)) void this.start(event);
    await settlesWithin(Promise.all(this.runningLastCopies), SHUTDOWN_GRACE / 2);
  }

  private async drain(first: QueuedEvent): Promise<void> {
    const sendProgress = (): void => this.waiting.forEach((event) => event.sendProgress());
    const progress = setInterval(sendProgress, first.ackWait / 3).unref();
    for (let event: QueuedEvent | undefined = first; event; event = this.waiting.shift()) {
      // So that its handler gets a whole `ackWait`, however long it has waited.
      if (event !== first) event.sendProgress();
      this.runningSince = performance.now();
      const ended = this.start(event);
      while (!(await settlesWithin(ended, this.timeLeft(event)))) {
        if (this.timeLeft(event) <= 0) break;
      }
    }
    clearInterval(progress);
    this.draining = undefined;
  }

  private start(event: QueuedEvent): Promise<void> {
    const ended = event.run().finally(() => this.runningLastCopies.delete(ended));
    if (event.isLastCopy) this.runningLastCopies.add(ended);
    return ended;
  }

  /** Until the next event starts anyway. A handler that outlasts `ackWait` may hang, and its event has been sent again. */
  private timeLeft({ ackWait }: QueuedEvent): number {
    return ackWait - (this.blockers.size > 0 ? 0 : performance.now() - this.runningSince);
  }
}
