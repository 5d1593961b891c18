import { isUtf8 } from 'node:buffer';
import type { ExecutionContext } from '@nestjs/common';
import { acceptKey, select, type Handler } from '../core/identity/selectors.js';
import { refuse } from '../core/errors.js';
import { withoutRepeats } from '../core/identity/keys.js';

/** What the transports' contexts offer, none of which is imported. */
interface TransportContext {
  /** RabbitMQ and Kafka */
  getMessage?(): { properties?: { headers?: object }; headers?: object };
  /** NATS */
  getHeaders?(): Iterable<[string, string[]]> | undefined;
  /** MQTT 5 */
  getPacket?(): { properties?: { userProperties?: object } };
  /** gRPC, whose context is the metadata */
  getMap?(): object;
}

/** The `key` option, or else the payload's `idempotencyKey`, or else the transport's header. */
export function messageKey(handler: Handler, context: ExecutionContext): string | undefined {
  const { settings, header } = handler;
  const [payload, transport] =
    context.getArgs<[{ idempotencyKey?: unknown } | undefined, TransportContext | undefined]>();
  if (settings.key !== undefined) {
    return acceptKey(handler, select(settings.key, [payload, context]));
  }
  return acceptKey(
    handler,
    payload?.idempotencyKey ?? (header && transport && headerValue(transport, header)),
  );
}

function headerValue(transport: TransportContext, header: string): unknown {
  const values = headersOf(transport)
    .filter(([name]) => name.toLowerCase() === header)
    .flatMap(([, value]) => value)
    .map((value) => (Buffer.isBuffer(value) ? textOf(value) : value));
  if (new Set(values).size > 1) throw refuse.keyInvalid('was sent twice with different values');
  const [value] = values;
  // gRPC's metadata are HTTP headers.
  return transport.getMap && typeof value === 'string' ? withoutRepeats(value) : value;
}

/** Binary ids, decoded as text, would all become the same run of replacement characters. */
function textOf(bytes: Buffer): string {
  return bytes.toString(isUtf8(bytes) ? 'utf8' : 'hex');
}

function headersOf(transport: TransportContext): [string, unknown][] {
  if (transport.getHeaders) return [...(transport.getHeaders() ?? [])];
  const message = transport.getMessage?.();
  const headers =
    message?.properties?.headers ??
    message?.headers ??
    transport.getPacket?.().properties?.userProperties ??
    transport.getMap?.();
  return Object.entries(headers ?? {});
}
