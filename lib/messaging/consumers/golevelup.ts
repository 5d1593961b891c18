// Checked against @golevelup/nestjs-rabbitmq 9.3. It is not imported, since a bundler would then ask every app for it.
import { isRefusal } from '../../errors.js';
import { areManyPatterns, type Custody, type DeliveryOutcome, type Terms } from '../message.js';
import {
  hasDeadLetterExchange,
  headersOf,
  messageIdOf,
  oversee,
  type AmqpMessage,
  type Channel,
  type QueueOptions,
} from '../transports/rabbitmq.js';
import { sendPaced, type Request, type Settlement } from '../transports/manual-ack.js';
import { replyOf } from '../transports/transport.js';
import type { DeliveryResult } from '../try.js';
import { CANNOT_PROTECT_BATCH, isClassWith, passOn, type ConsumerAdapter } from './consumer.js';

interface HandlerConfig {
  readonly type: 'subscribe' | 'rpc';
  readonly name?: string;
  readonly queue?: string;
  readonly queueOptions?: QueueOptions;
  readonly batchOptions?: object;
  readonly routingKey?: string | string[];
  readonly bindings?: { readonly routingKey: string }[];
}

interface Connection {
  readonly channels: Record<string, Channel>;
  readonly configuration: {
    readonly queues?: { readonly name: string; readonly options?: QueueOptions }[];
    readonly handlers?: Record<string, HandlerConfig | HandlerConfig[]>;
    readonly defaultHandler?: string;
  };
}

interface ConnectionManager {
  getConnections(): Connection[];
}

/** What the library sends, whatever was asked for. */
const OVERRULED: Partial<Record<DeliveryOutcome, Settlement>> = {
  'again later': 'requeue',
  'not committed': 'retry',
};

/** The same if it was asked for while the message still waited, which only an interceptor's timeout does. */
const AFTER_TIMEOUT: Partial<Record<DeliveryOutcome, Settlement>> = {
  ...OVERRULED,
  ran: 'ack',
  settled: 'ack',
  never: 'dead-letter',
};

/** `@RabbitSubscribe` and `@RabbitRPC`, which are called with the payload, the AMQP message and its headers. */
export const golevelup: ConsumerAdapter = (key, config: HandlerConfig) => {
  if (typeof key !== 'symbol' || key.description !== 'RABBIT_HANDLER') return undefined;
  const isRpc = config.type === 'rpc';
  const { routingKey = [], bindings = [] } = config;
  const hasManyPatterns = areManyPatterns(
    [routingKey, bindings.map((each) => each.routingKey)].flat(),
  );
  let managers: ConnectionManager[] | undefined;
  return {
    isEvent: false,
    isRequest: isRpc,
    hasHeaders: true,
    isBatch: config.batchOptions !== undefined,
    describe([payload, delivered], { providers, warn }) {
      const messages = [delivered].flat().filter(isAmqpMessage);
      if (messages.length === 0) return undefined;
      // The module's `handlers` option can make any subscriber a batch's.
      const isBatch = Array.isArray(delivered);
      if (isBatch) warn(CANNOT_PROTECT_BATCH);
      managers ??= providers(isClassWith('addConnection', 'getConnections')) as ConnectionManager[];
      const connections = managers.flatMap((manager) => manager.getConnections());
      const channels = connections.flatMap((connection) => Object.values(connection.channels));
      return {
        payload,
        content: [payload],
        pattern: hasManyPatterns ? messages[0]?.fields?.routingKey : undefined,
        redelivery: 'counted',
        keepsRejected: () => isRpc || connections.some((each) => deadLetters(config, each)),
        repliesWithRefusal: (outcome) => isRpc && outcome === 'settled',
        headers: () => (isBatch ? [] : headersOf(messages[0])),
        messageId: () => (isBatch ? undefined : messageIdOf(messages[0])),
        takeCustody: (terms) => overrule(channels, messages, terms, isRpc),
        answer: (ending) => answer(ending, isRpc, channels.length > 0),
      };
    },
  };
};

function answer(ending: DeliveryResult, isRpc: boolean, canOverrule: boolean): unknown {
  if (ending.outcome === 'settled') {
    if (!isRpc) return undefined;
    if ('error' in ending) return isRefusal(ending.error) ? replyOf(ending.error) : undefined;
  }
  // An error handler might count this as a failed try. An RPC must throw, or it would be answered.
  if (ending.outcome === 'again later' && !isRpc && canOverrule) return undefined;
  return passOn(ending);
}

/** The app's `errorBehavior` is meant for its own errors, and would drop a refused message or loop on it. */
function overrule(channels: Channel[], messages: object[], terms: Terms, isRpc: boolean): Custody {
  let stage: 'waiting' | 'running' | DeliveryOutcome = 'waiting';
  const early: Request[] = [];
  const send = (request: Request): void => {
    if (stage === 'waiting') {
      terms.caller.hasStoppedWaiting = true;
      return void early.push(request);
    }
    const { settlement: asked } = request;
    const overruled = stage === 'running' ? undefined : OVERRULED[stage];
    const wouldLoop = stage === 'never' && asked === 'requeue';
    void sendPaced(request, wouldLoop ? 'dead-letter' : (overruled ?? asked), terms);
  };
  for (const message of messages) oversee(channels, message, send);
  return {
    start: () => void (stage = 'running'),
    wasGivenBack: ([result]) => isNack(result),
    finish(outcome): void {
      stage = outcome;
      const settlement = AFTER_TIMEOUT[outcome] ?? 'retry';
      // Only a redelivery can still be given the reply.
      const needsReply = isRpc && settlement === 'ack';
      for (const request of early) {
        void sendPaced(request, needsReply ? 'requeue' : settlement, terms);
      }
    },
  };
}

/** The queue may be declared by the decorator, by the module's `handlers` or by its `queues`. */
function deadLetters(config: HandlerConfig, { configuration }: Connection): boolean {
  const { handlers = {}, queues = [], defaultHandler = '' } = configuration;
  const configs = [config, handlers[config.name ?? defaultHandler] ?? []].flat();
  const declared = queues.filter(({ name }) => configs.some(({ queue }) => queue === name));
  return [
    ...configs.map((each) => each.queueOptions),
    ...declared.map((each) => each.options),
  ].some(hasDeadLetterExchange);
}

function isAmqpMessage(value: unknown): value is AmqpMessage {
  return ['fields', 'properties'].every((field) => field in Object(value));
}

function isNack(value: unknown): boolean {
  return ['requeue', '_requeue'].every((field) => field in Object(value));
}
