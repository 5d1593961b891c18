// Checked against @golevelup/nestjs-rabbitmq 9.3. It is not imported, since a bundler would then ask every app for it.
//
// A rejected message reaches the app's `errorHandler` as an IdempotencyError, and is dead-lettered unless that acks it.
// A rejected RPC gets no reply unless the `errorHandler` sends one. A batch is acked or nacked as a whole, so a handler
// that calls `execute()` for each message returns `new Nack(true)` if one has failed.
import { isRefusal } from '../../errors.js';
import {
  areManyPatterns,
  type Acknowledger,
  type DeliveryOutcome,
  type DeliveryContext,
} from '../message.js';
import {
  hasDeadLetterExchange,
  readHeaders,
  readMessageId,
  interceptAcks,
  type AmqpMessage,
  type Channel,
  type QueueOptions,
} from '../transports/rabbitmq.js';
import { sendPaced, type SettleRequest, type Settlement } from '../transports/manual-ack.js';
import { toReply } from '../transports/transport.js';
import type { DeliveryResult } from '../try.js';
import {
  CANNOT_PROTECT_BATCH,
  isClassWith,
  returnOrThrow,
  type ConsumerAdapter,
} from './consumer.js';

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

/** What is sent after these outcomes, whatever golevelup asks for. */
const FORCED_SETTLEMENT: Partial<Record<DeliveryOutcome, Settlement>> = {
  'again later': 'requeue',
  'not committed': 'retry',
};

/** What is sent in the end if golevelup has asked while the message still waited, as after an interceptor's timeout. */
const SETTLEMENT_AFTER_TIMEOUT: Partial<Record<DeliveryOutcome, Settlement>> = {
  ...FORCED_SETTLEMENT,
  ran: 'ack',
  settled: 'ack',
  rejected: 'dead-letter',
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
        keepsRejected: () => isRpc || connections.some((each) => declaresDeadLetters(config, each)),
        repliesWithRefusal: (outcome) => isRpc && outcome === 'settled',
        headers: () => (isBatch ? [] : readHeaders(messages[0])),
        messageId: () => (isBatch ? undefined : readMessageId(messages[0])),
        createAcknowledger: (delivery) => correctSettlements(channels, messages, delivery, isRpc),
        answer: (result) => answer(result, isRpc, channels.length > 0),
      };
    },
  };
};

function answer(result: DeliveryResult, isRpc: boolean, interceptsAcks: boolean): unknown {
  if (result.outcome === 'settled') {
    if (!isRpc) return undefined;
    if ('error' in result) return isRefusal(result.error) ? toReply(result.error) : undefined;
  }
  // golevelup then acks, which is turned into a requeue. If this threw, an error handler might count a failed try.
  // An RPC must throw all the same, or it would be answered.
  if (result.outcome === 'again later' && !isRpc && interceptsAcks) return undefined;
  return returnOrThrow(result);
}

/**
 * golevelup settles every message itself, and after an error it follows the app's `errorBehavior`. That is meant
 * for the app's own errors, and would drop a refused message or loop on it. So its acks and nacks are corrected here.
 */
function correctSettlements(
  channels: Channel[],
  messages: object[],
  delivery: DeliveryContext,
  isRpc: boolean,
): Acknowledger {
  let stage: 'waiting' | 'running' | DeliveryOutcome = 'waiting';
  const afterTimeout: SettleRequest[] = [];
  const send = (request: SettleRequest): void => {
    if (stage === 'waiting') {
      delivery.caller.hasStoppedWaiting = true;
      return void afterTimeout.push(request);
    }
    const { settlement: asked } = request;
    const forced = stage === 'running' ? undefined : FORCED_SETTLEMENT[stage];
    const wouldLoop = stage === 'rejected' && asked === 'requeue';
    void sendPaced(request, wouldLoop ? 'dead-letter' : (forced ?? asked), delivery);
  };
  for (const message of messages) interceptAcks(channels, message, send);
  return {
    start: () => void (stage = 'running'),
    wasGivenBack: ([result]) => isNack(result),
    finish(outcome): void {
      stage = outcome;
      const settlement = SETTLEMENT_AFTER_TIMEOUT[outcome] ?? 'retry';
      // Only a redelivery can still be given the reply.
      const needsReply = isRpc && settlement === 'ack';
      for (const request of afterTimeout) {
        void sendPaced(request, needsReply ? 'requeue' : settlement, delivery);
      }
    },
  };
}

/** The queue may be declared by the decorator, by the module's `handlers` or by its `queues`. */
function declaresDeadLetters(config: HandlerConfig, { configuration }: Connection): boolean {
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
