// Checked against @nestjs/event-emitter 12 and @nestjs/cqrs 12. A refusal never reaches whoever emitted the event.
// A duplicate is held while its key is in use, and `emitAsync` waits for that, for up to `maxHoldTime`.
import { classNameOf } from '../../codecs/instances.js';
import { isPlainObject } from '../../identity/fingerprint.js';
import { areManyPatterns } from '../message.js';
import { returnOrThrow, type ConsumerAdapter } from './consumer.js';

const ON_EVENT = 'EVENT_LISTENER_METADATA';
const EVENTS_HANDLER = '__eventsHandler__';

/** `@OnEvent`, and the `handle` of an `@EventsHandler`. Neither is told an event's name, so its class stands for that. */
export const listeners: ConsumerAdapter = (key, declared: unknown[], method) => {
  if (key !== ON_EVENT && (key !== EVENTS_HANDLER || method !== 'handle')) return undefined;
  const events =
    key === ON_EVENT ? (declared as { event: unknown }[]).map(({ event }) => event) : declared;
  const hasManyPatterns = areManyPatterns(events.flat());
  return {
    isEvent: false,
    hasHeaders: false,
    describe: ([payload, ...others]) => ({
      payload,
      payloads: [payload, ...others],
      pattern: hasManyPatterns && !isPlainObject(payload) ? classNameOf(payload) : undefined,
      redelivery: 'never',
      answer: (result) =>
        result.outcome === 'settled' && 'error' in result ? undefined : returnOrThrow(result),
    }),
  };
};
