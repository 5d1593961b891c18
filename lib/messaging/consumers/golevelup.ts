// Checked against @golevelup/nestjs-rabbitmq 9.3. It is not imported, since a bundler would then ask every app for it.
import { isRefusal } from '../../core/errors.js';
import {
  areManyPatterns,
  BY_BROKER,
  type Custody,
  type DeliveryOutcome,
  type Terms,
} from '../message.js';
import {
  headersOf,
  oversee,
  sendPaced,
  type AmqpMessage,
  type Channel,
  type Settlement,
} from '../transports/amqp-channel.js';
import { replyOf } from '../transports/transport.js';
import type { Ending } from '../try.js';
import { CANNOT_PROTECT_BATCH, passOn, type ConsumerAdapter } from './consumer.js';

interface HandlerConfig {
  readonly type: 'subscribe' | 'rpc';
  readonly batchOptions?: object;
  readonly routingKey?: string | string[];
  readonly bindings?: { readonly routingKey: string }[];
}

interface ConnectionManager {
  getConnections(): { channels: Record<string, Channel> }[];
}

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
      managers ??= providers(isConnectionManager) as ConnectionManager[];
      const channels = managers
        .flatMap((manager) => manager.getConnections())
        .flatMap((connection) => Object.values(connection.channels));
      return {
        payload,
        content: [payload],
        pattern: hasManyPatterns ? messages[0]?.fields?.routingKey : undefined,
        redelivery: BY_BROKER,
        hearsRefusal: (outcome) => isRpc && outcome === 'settled',
        headers: () => (isBatch ? [] : headersOf(messages[0])),
        takeCustody: (terms) => overrule(channels, messages, terms),
        answer: (ending) => answer(ending, isRpc, channels.length > 0),
      };
    },
  };
};

function answer(ending: Ending, isRpc: boolean, canOverrule: boolean): unknown {
  if (ending.outcome === 'settled') {
    if (!isRpc) return undefined;
    if ('error' in ending) return isRefusal(ending.error) ? replyOf(ending.error) : undefined;
  }
  // An error handler might count this as a failed try. An RPC must throw, or it would be answered.
  if (ending.outcome === 'again later' && !isRpc && canOverrule) return undefined;
  return passOn(ending);
}

/** The app's `errorBehavior` is meant for its own errors, and would drop a refused message or loop on it. */
function overrule(channels: Channel[], messages: object[], terms: Terms): Custody {
  let stage: 'waiting' | 'recalled' | 'running' | DeliveryOutcome = 'waiting';
  const decide = (asked: Settlement): Settlement => {
    // Only an interceptor's timeout settles a message that still waits.
    if (stage === 'waiting') stage = 'recalled';
    if (stage === 'recalled' || stage === 'again later' || stage === 'not committed') {
      return 'requeue';
    }
    return stage === 'never' && asked === 'requeue' ? 'dead-letter' : asked;
  };
  for (const message of messages) {
    oversee(channels, message, (request) => sendPaced(request, decide(request.settlement), terms));
  }
  return {
    isRecalled: () => stage === 'recalled',
    start: () => void (stage = 'running'),
    wasGivenBack: ([result]) => isNack(result),
    finish: (outcome) => void (stage = outcome),
  };
}

function isAmqpMessage(value: unknown): value is AmqpMessage {
  return ['fields', 'properties'].every((field) => field in Object(value));
}

function isNack(value: unknown): boolean {
  return ['requeue', '_requeue'].every((field) => field in Object(value));
}

function isConnectionManager(token: unknown): boolean {
  const prototype = Object((token as { prototype?: object }).prototype) as object;
  return ['addConnection', 'getConnections'].every((method) => method in prototype);
}
