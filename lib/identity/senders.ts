// Where each sender of webhooks puts an event's id. Store keys are made of these ids, so a row that changes runs old events again.
import type { IncomingHttpHeaders } from 'node:http';
import { unescape } from 'node:querystring';
import { fingerprintOf } from './fingerprint.js';
import { withoutRepeats } from './keys.js';

/**
 * A service whose webhooks the library knows. The body may be JSON or a form, parsed or not. The key is:
 *
 * - `stripe`, `paypal`: the `id`. PayPal's IPN is not covered.
 * - `github`: the header `X-GitHub-Delivery`, which is not signed.
 * - `shopify`: the header `X-Shopify-Webhook-Id`, which is not signed. Two subscriptions to one topic
 *   are two deliveries.
 * - `adyen`: each item's `eventCode`, `pspReference`, `success`, `merchantAccountCode` and
 *   `disputeStatus`, or for other webhooks a hash of the body. SOAP is not covered.
 * - `twilio`: a status callback's Sid and status, or else the unsigned header
 *   `I-Twilio-Idempotency-Token`, or else an inbound message's Sid. For GET, set `methods` and `key`.
 * - `slack`: the `event_id`, or the `trigger_id` of a command or an interaction.
 * - `sns`: the `MessageId`, or under raw delivery, which is not signed, `x-amz-sns-message-id`.
 * - `standard`, for Standard Webhooks and Svix: the header `webhook-id` or `svix-id`.
 * - `cloudevents`: the `source` and the `id`, from the `ce-` headers or the body.
 *
 * Handshakes run each time, and so do the Twilio and Slack requests that have no id. A batch is one
 * delivery, so if your sender regroups events, also call `execute()` for each. Give `inspect()` a key
 * of several fields as a list, in the order above.
 */
export type WebhookSender =
  | 'stripe'
  | 'github'
  | 'shopify'
  | 'paypal'
  | 'adyen'
  | 'twilio'
  | 'slack'
  | 'sns'
  | 'standard'
  | 'cloudevents';

type Fields = Readonly<Record<string, unknown>>;

/** A request with its body parsed. A body that is neither JSON nor a form has no fields. */
export interface WebhookRequest {
  readonly method: string;
  readonly headers: IncomingHttpHeaders;
  readonly body: Fields;
}

/** The sender gives this kind of delivery no id, so it runs each time. */
export const NO_ID = Symbol('no id');

export interface Sender {
  /** The key, or `NO_ID`. Undefined if the delivery should have an id, and has none. */
  readonly id: (delivery: WebhookRequest) => unknown;
  readonly isHandshake?: (delivery: WebhookRequest) => boolean;
  /** Nothing is read from its body, which may be large. */
  readonly hasIdInHeader?: boolean;
  /** The body that it needs with a 2xx. */
  readonly acknowledgement?: string;
  /** It gives an event up after a 4xx. */
  readonly retriesOnly5xx?: boolean;
}

export const SENDERS: Readonly<Record<WebhookSender, Sender>> = {
  stripe: { id: ({ body }) => body.id },
  github: {
    id: (delivery) => header(delivery, 'x-github-delivery'),
    hasIdInHeader: true,
    isHandshake: (delivery) => header(delivery, 'x-github-event') === 'ping',
  },
  // Not the event id, which all deliveries that one action causes have in common.
  shopify: {
    id: (delivery) => header(delivery, 'x-shopify-webhook-id', 'shopify-webhook-id'),
    hasIdInHeader: true,
  },
  paypal: { id: ({ body }) => body.id },
  adyen: { id: adyenId, acknowledgement: '[accepted]' },
  twilio: { id: twilioId },
  slack: {
    id: slackId,
    isHandshake: ({ body }) => body.type === 'url_verification' || 'ssl_check' in body,
  },
  sns: {
    id: (delivery) => snsField(delivery, 'MessageId', 'x-amz-sns-message-id'),
    isHandshake: (delivery) =>
      String(snsField(delivery, 'Type', 'x-amz-sns-message-type')).endsWith('Confirmation'),
    retriesOnly5xx: true,
  },
  standard: {
    id: (delivery) => header(delivery, 'webhook-id', 'svix-id'),
    hasIdInHeader: true,
    // The challenge is not signed, so it must not turn off the key of a delivery that is.
    isHandshake: ({ headers }) =>
      'webhook-challenge' in headers && !('webhook-id' in headers || 'svix-id' in headers),
  },
  cloudevents: { id: cloudEventId, isHandshake: ({ method }) => method === 'OPTIONS' },
};

function adyenId({ body }: WebhookRequest): unknown {
  const { notificationItems: items } = body;
  if (!Array.isArray(items)) return Object.keys(body).length > 0 ? adyenItemId(body) : undefined;
  return items.flatMap((item) => adyenItemId(fieldsOf(item).NotificationRequestItem));
}

/** The families other than payments, such as transfers, have no id in common, so their content counts. */
function adyenItemId(item: unknown): unknown[] {
  const id = pick(item, 'eventCode', 'pspReference');
  // A failure and a success may share a reference, and so may the reports of two accounts and the stages of a dispute.
  const fields = fieldsOf(item);
  const dispute =
    fieldsOf(fields.additionalData).disputeStatus ?? fields['additionalData.disputeStatus'];
  const details = [fields.success, fields.merchantAccountCode, dispute].filter(Boolean).map(String);
  // A duplicate may have another date.
  return id ? [...id, ...details] : [fingerprintOf([{ ...fields, eventDate: null }])];
}

/** Two steps of a call or a conversation may have the same fields, so only the token tells them apart. */
function twilioId(delivery: WebhookRequest): unknown {
  const { body } = delivery;
  // Event Streams posts a batch of CloudEvents.
  if (Array.isArray(body)) return cloudEventId(delivery);
  return (
    pick(body, 'MessageSid', 'MessageStatus') ??
    pick(body, 'RecordingSid', 'RecordingStatus') ??
    pick(body, 'CallSid', 'CallStatus', 'SequenceNumber') ??
    header(delivery, 'i-twilio-idempotency-token') ??
    pick(body, 'MessageSid', 'SmsStatus') ??
    ('AccountSid' in body || 'CallSid' in body ? NO_ID : undefined)
  );
}

/** An event, a slash command, or an interaction, whose JSON is in a form's field. */
function slackId({ body }: WebhookRequest): unknown {
  if (typeof body.payload === 'string') return parseJson(body.payload).trigger_id || NO_ID;
  return body.type === 'app_rate_limited' ? NO_ID : (body.event_id ?? body.trigger_id);
}

/** The envelope comes first, since it is signed. Under raw message delivery there are only the headers. */
function snsField(delivery: WebhookRequest, field: string, name: string): unknown {
  const { body } = delivery;
  return pick(body, 'TopicArn', 'Signature') ? body[field] : header(delivery, name);
}

/** In binary, batch or structured mode. */
function cloudEventId(delivery: WebhookRequest): unknown {
  const { body } = delivery;
  const [source, id] = [header(delivery, 'ce-source'), header(delivery, 'ce-id')];
  if (source && id) return [unescape(source), unescape(id)];
  // In binary mode the body is the app's data, whose own id names no event.
  const idOf = (event: unknown): unknown[] | undefined =>
    pick(event, 'specversion') && pick(event, 'source', 'id');
  if (!Array.isArray(body)) return idOf(body);
  return body.length > 0 ? body.flatMap(idOf) : NO_ID;
}

/** A header under any of its names. Undefined if they disagree, since the signature covers only one. */
function header({ headers }: WebhookRequest, ...names: string[]): string | undefined {
  const values = new Set(names.flatMap((name) => headers[name] ?? []).map(withoutRepeats));
  return values.size === 1 ? [...values][0] : undefined;
}

/** The values of these fields, if it has them all. */
function pick(from: unknown, ...names: string[]): unknown[] | undefined {
  const values = names.map((name) => fieldsOf(from)[name]);
  return values.every(Boolean) ? values : undefined;
}

export function fieldsOf(value: unknown): Fields {
  return typeof value === 'object' && value !== null ? (value as Fields) : {};
}

export function parseJson(text: string): Fields {
  try {
    return fieldsOf(JSON.parse(text));
  } catch {
    return {};
  }
}
