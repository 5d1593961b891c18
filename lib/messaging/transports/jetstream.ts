// Checked against @nestjs-plugins/nestjs-nats-jetstream-transport 2.2, and the nats 2.29 that it uses.
import { isObservable, lastValueFrom } from 'rxjs';
import { whileWaiting, type Custody, type Redelivery, type Terms } from '../message.js';
import { ManualAck, type Settlement } from './manual-ack.js';
import { deliveredOnce, type Transport } from './transport.js';
import type { MessageRetryQueue } from '../../engine/message-retry-queue.js';
import { SHUTDOWN_GRACE } from '../../engine/shutdown.js';
import { settlesWithin } from '../../time.js';

interface NatsMessage {
  readonly subject?: string;
  readonly headers?: Iterable<[string, string[]]> & { get(name: string): string };
  /** Only a request has it. */
  readonly respond?: unknown;
}

interface StreamMessage extends NatsMessage, Record<keyof typeof MEANING_OF, Settle> {
  readonly seq: number;
  /** In spite of its name, the count includes the first delivery. */
  readonly info: { readonly redeliveryCount: number };
  working(): void;
}

type Settle = (...args: unknown[]) => unknown;
type Handler = (data: unknown, context: { message: StreamMessage }) => Promise<unknown>;

/** As the app gives them. */
export interface ConsumerOptions {
  readonly manualAck?: boolean;
  readonly ackPolicy?: 'Explicit' | 'All' | 'None';
  /** Milliseconds. */
  readonly ackWait?: number;
  readonly maxDeliver?: number;
}

/** As the server has it. A durable consumer that exists keeps its own, whatever the app's options say. */
export interface ConsumerConfig {
  readonly ack_policy?: string;
  /** Nanoseconds. */
  readonly ack_wait?: number;
  readonly max_deliver?: number;
}

const MEANING_OF = { ack: 'ack', ackAck: 'ack', nak: 'requeue', term: 'dead-letter' } as const;
const DEFAULT_ACK_WAIT = 30_000;

interface StreamEvent {
  readonly manualAck: ManualAck;
  readonly handlers: number;
  readonly line: SubjectQueue;
  readonly turn: Turn;
  /** Under `ackPolicy: 'All'` any later ack covers it, even the next process's. */
  readonly isCovered: boolean;
  /** They go on after an interceptor's timeout, which ends the event's handling. */
  readonly waits: Promise<void>[];
}

const events = new WeakMap<object, StreamEvent>();

/** Its events come from a stream, and its requests over core NATS. */
export const jetStream: Transport<{ message?: NatsMessage }> = {
  recognizes: ({ message }) => events.has(message as object) || isRequest(message),
  describe(received) {
    const raw = received.context.message as StreamMessage;
    const message = {
      ...deliveredOnce(received, () => raw.headers ?? []),
      pattern: raw.subject,
      messageId: () => raw.headers?.get('Nats-Msg-Id') || undefined,
    };
    const event = events.get(raw);
    if (!event) return message;
    return {
      ...message,
      get redelivery(): Redelivery {
        return event.turn.isLastCopy || event.manualAck.isGone ? 'never' : 'counted';
      },
      place: `subject ${raw.subject}, sequence ${raw.seq}`,
      takeCustody: (terms) => custodyOf(event, terms),
    };
  },
};

function custodyOf(event: StreamEvent, terms: Terms): Custody {
  const { turn } = event;
  const interval = turn.ackWait / 3;
  const sendProgress = (): number => (turn.working(), interval);
  const custody = whileWaiting(
    event.manualAck.enter(event.handlers, terms),
    interval,
    sendProgress,
  );
  const letGo = event.line.hold(terms.holds);
  let endWait: () => void;
  event.waits.push(new Promise((resolve) => (endWait = resolve)));
  return {
    ...custody,
    // The key's holder may hang, and order is lost anyway. But a later ack must not cover this event.
    noteKeyInUse: event.isCovered ? undefined : letGo,
    start(isInTransaction): void {
      letGo();
      if (terms.hasWaited()) turn.working();
      if (!terms.caller.hasStoppedWaiting) endWait();
      custody.start?.(isInTransaction);
    },
    finish(outcome): void {
      letGo();
      endWait();
      custody.finish?.(outcome);
    },
  };
}

/** Wraps what the server calls for each event of one subject, which stands for this many `handlers`. */
export function queueEvents(
  handle: Handler,
  handlers: number,
  report: (error: unknown) => void,
  getConfig: () => ConsumerConfig | undefined,
  options: ConsumerOptions = {},
): { receive: Handler; queue: SubjectQueue } {
  const line = new SubjectQueue();
  // It must not make the server wait, which would then fail at a shutdown.
  const receive: Handler = (data, context) => {
    const { message } = context;
    // A subclass of the server may subscribe in a way of its own.
    const config = getConfig() ?? toConfig(options);
    const { ack_policy: ackPolicy, ack_wait = 0, max_deliver: maxDeliver = 0 } = config;
    const [isAcknowledged, isCovered] = [ackPolicy !== 'none', ackPolicy === 'all'];
    const manualAck = acknowledgerOf(message);
    // The server's own ack would come as soon as this returns.
    const autoAck = isAcknowledged && !options.manualAck ? message.ack : undefined;
    if (autoAck) message.ack = (): void => undefined;

    const waits: Promise<void>[] = [];
    const turn: Turn = {
      isLastCopy:
        !isAcknowledged ||
        isCovered ||
        (maxDeliver > 0 && message.info.redeliveryCount >= maxDeliver),
      // With no acks, the server's means nothing. An ordered consumer's is 22 hours.
      ackWait: (isAcknowledged ? ack_wait / 1e6 : options.ackWait) || DEFAULT_ACK_WAIT,
      working(): void {
        try {
          if (isAcknowledged) message.working();
        } catch {
          // The connection has closed, so the server has taken it back.
        }
      },
      async take(): Promise<void> {
        try {
          const result = await handle(data, context);
          // An exception filter has seen the stream's error.
          if (isObservable(result)) await lastValueFrom(result).catch(() => undefined);
        } catch (error) {
          // As the server would.
          report(error);
          message.term();
        }
        await Promise.all(waits);
        autoAck?.();
        if (isCovered) await manualAck.sending;
      },
    };
    events.set(message, { manualAck, handlers, line, turn, isCovered, waits });
    line.add(turn);
    return Promise.resolve();
  };
  return { receive, queue: line };
}

function toConfig({ ackPolicy, ackWait = 0, maxDeliver }: ConsumerOptions): ConsumerConfig {
  return { ack_policy: ackPolicy?.toLowerCase(), ack_wait: ackWait * 1e6, max_deliver: maxDeliver };
}

function acknowledgerOf(message: StreamMessage): ManualAck {
  const methods = Object.keys(MEANING_OF) as (keyof typeof MEANING_OF)[];
  const real = Object.fromEntries(methods.map((name) => [name, message[name].bind(message)]));
  // The server sends a failed event again by itself, after the `ackWait` that the app has chosen.
  const senders = { ack: real.ack, requeue: real.nak, 'dead-letter': real.term, retry: undefined };
  const settle = (settlement: Settlement): void => void senders[settlement]?.();
  const manualAck = new ManualAck(settle);
  for (const name of methods) {
    message[name] = (...args): unknown => {
      let reply: unknown;
      manualAck.request({
        settlement: MEANING_OF[name],
        send: (instead) => (instead ? settle(instead) : void (reply = real[name]?.(...args))),
      });
      // An ack that waits for a commit cannot be confirmed to the handler, for which the commit waits.
      return name === 'ackAck' ? Promise.resolve(reply ?? false) : undefined;
    };
  }
  return manualAck;
}

function isRequest(message: NatsMessage | undefined): boolean {
  return typeof message?.subject === 'string' && typeof message.respond === 'function';
}

// The server runs a subject's events one at a time, and may then acknowledge them. But it does not wait for the
// stream that an interceptor makes of a handler. So they line up here, where they can be kept from timing out too.

export interface Turn {
  /** The server may never send this event again. */
  readonly isLastCopy: boolean;
  /** Milliseconds after which the server takes it back. */
  readonly ackWait: number;
  /** Tells the server that it is still in progress. */
  working(): void;
  take(): Promise<void>;
}

export class SubjectQueue {
  isClosed = false;
  private waiting: Turn[] = [];
  private readonly runningLastCopies = new Set<Promise<void>>();
  /** One entry for each protected handler that the line stands still for. */
  private readonly held = new Set<object>();
  private retryQueue?: Pick<MessageRetryQueue, 'stopHoldingUntil'>;
  private runningSince = 0;
  private moving?: Promise<void>;

  add(turn: Turn): void {
    if (this.isClosed && !turn.isLastCopy) return;
    if (this.moving) this.waiting.push(turn);
    else this.moving = this.move(turn);
  }

  /** The line stands still until the function that this gives is called. */
  hold(holds: Pick<MessageRetryQueue, 'stopHoldingUntil'>): () => void {
    const entry = {};
    this.retryQueue = holds;
    this.held.add(entry);
    return () => void (this.held.delete(entry) && (this.runningSince = performance.now()));
  }

  /** Leaves to the server what it will send again, and finishes the rest once no more can come. */
  async close(disconnected: Promise<unknown>): Promise<void> {
    this.isClosed = true;
    this.waiting = this.waiting.filter(({ isLastCopy }) => isLastCopy);
    await Promise.allSettled([disconnected]);
    if (this.waiting.length + this.runningLastCopies.size === 0) return;
    const finished = this.finish();
    await (this.retryQueue?.stopHoldingUntil(finished) ?? finished);
  }

  /** In order while there is time, and then all at once, since to lose them would be worse. */
  private async finish(): Promise<void> {
    if (this.moving) await settlesWithin(this.moving, SHUTDOWN_GRACE / 2);
    for (const turn of this.waiting.splice(0)) void this.start(turn);
    await settlesWithin(Promise.all(this.runningLastCopies), SHUTDOWN_GRACE / 2);
  }

  private async move(first: Turn): Promise<void> {
    const sendProgress = (): void => this.waiting.forEach((turn) => turn.working());
    const progress = setInterval(sendProgress, first.ackWait / 3).unref();
    for (let turn: Turn | undefined = first; turn; turn = this.waiting.shift()) {
      // So that the wait takes nothing from its handler's time.
      if (turn !== first) turn.working();
      this.runningSince = performance.now();
      const ended = this.start(turn);
      while (!(await settlesWithin(ended, this.patience(turn))) && this.patience(turn) > 0);
    }
    clearInterval(progress);
    this.moving = undefined;
  }

  private start(turn: Turn): Promise<void> {
    const ended = turn.take().finally(() => this.runningLastCopies.delete(ended));
    if (turn.isLastCopy) this.runningLastCopies.add(ended);
    return ended;
  }

  /** A handler that outlasts `ackWait` may hang, and the server has sent its event again by then anyway. */
  private patience({ ackWait }: Turn): number {
    return ackWait - (this.held.size > 0 ? 0 : performance.now() - this.runningSince);
  }
}
