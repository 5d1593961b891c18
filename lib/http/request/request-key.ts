// Where a request's key is: in its header, where the `key` option says, or where a webhook's sender puts its event's id.
import { parse as parseForm } from 'node:querystring';
import { parseItem } from 'structured-headers';
import { refuse } from '../../errors.js';
import { readKey, withoutRepeats, type Key } from '../../identity/keys.js';
import { acceptKey, select, type HandlerRules } from '../../identity/selectors.js';
import { fieldsOf, NO_ID, parseJson, type WebhookRequest } from '../../identity/senders.js';
import { mediaTypeOf, type HttpRequest } from './request.js';
import { FORM_TYPE, previewBody } from './unread-body.js';

/** Whether a request may have a key, or must. Any other passes through untouched. */
export function needsProtection(rules: HandlerRules, request: HttpRequest): boolean {
  const { settings, header } = rules;
  if (!settings.enabled || !settings.methods.includes(request.method)) return false;
  const hasHeader = header !== undefined && request.headers[header] !== undefined;
  return hasHeader || settings.key !== undefined || settings.required || rules.needsRandomKey();
}

/** The checked key from the header. It throws for one that is not usable. */
export function readHeaderKey(rules: HandlerRules, request: HttpRequest): Key | undefined {
  const sent = rules.header && parseHeaderKey(request.headers[rules.header]);
  return sent === undefined ? undefined : readKey(sent, rules.settings);
}

/** How Node, fetch and proxies join a header that was sent twice. */
const SEPARATOR = ', ';
const QUOTED = /^"(?:\\.|[^"\\])*"$/;

/** The key in a header's value. The IETF draft's `"abc"` and a bare `abc` are one key. */
export function parseHeaderKey(header: string | string[] | undefined): string | undefined {
  if (header === undefined) return undefined;
  const value = withoutRepeats(Array.isArray(header) ? header.join(SEPARATOR) : header);
  if (!/^[\x20-\x7e]*$/.test(value)) {
    throw refuse.keyInvalid('has characters that are not printable ASCII');
  }
  if (!value.includes(SEPARATOR) || QUOTED.test(value)) return unquote(value);

  const [key = '', ...repeats] = value.split(SEPARATOR).map(withoutRepeats).map(unquote);
  if (repeats.every((repeat) => repeat === key)) return key;
  throw refuse.keyInvalid(
    'was sent twice with different values. A key with a comma and a space needs quotes',
  );
}

function unquote(value: string): string {
  if (!value.startsWith('"')) return value;
  try {
    return parseItem(value)[0] as string;
  } catch {
    throw refuse.keyInvalid('starts with a quote, but is not a well-formed quoted string');
  }
}

/** What `selectKey` gives for a sender's handshake, which runs each time. */
const HANDSHAKE = Symbol('handshake');

/** Calls the `key` option, if it is set. An async one gives a promise. */
export function selectKey(rules: HandlerRules, request: HttpRequest, context: unknown): unknown {
  const sender = rules.webhook?.sender;
  if (!sender) return rules.settings.key && select(rules, 'key', [request, context]);
  const delivery = keyNeedsWebhookBody(rules) ? withParsedBody(request) : request;
  if (sender.isHandshake?.(delivery as WebhookRequest)) return HANDSHAKE;
  return select(rules, 'key', [delivery, context]);
}

/** The checked key from `selectKey`, or undefined if the request runs with none. */
export function acceptSelectedKey(rules: HandlerRules, selected: unknown): Key | undefined {
  if (rules.webhook?.sender) return acceptEventId(rules, selected);
  const selector = rules.settings.key;
  // A proxy may repeat any header that carries a key.
  const isHeader = typeof selector === 'string' && selector.startsWith('headers.');
  const key = isHeader && typeof selected === 'string' ? withoutRepeats(selected) : selected;
  return acceptKey(rules, key);
}

function acceptEventId(rules: HandlerRules, id: unknown): Key | undefined {
  const { name, settings, webhook, log } = rules;
  if (id === HANDSHAKE) return undefined;
  if (id === NO_ID) {
    log.warnOnce(
      `The sender '${webhook?.name}' gives some deliveries to ${name} no id, so those run each time that they come. ` +
        'Make the handler safe to repeat, or set key.',
    );
    return undefined;
  }
  if (id === undefined && settings.required) {
    log.warnOnce(
      `A delivery to ${name} lacks the id that the sender '${webhook?.name}' gives its events, so it was refused. ` +
        'Check the sender and key options, and that a body which the app has read is at request.body or request.rawBody.',
    );
    throw refuse.keyRequired(", and this delivery lacks its event's id");
  }
  // The joined ids of a batch may be long, so this is checked as an event's key is.
  return acceptKey(rules, id, true);
}

/** A stream can be previewed only once, and `willReplay` asks for the key before the claim does. */
const previews = new WeakMap<HttpRequest, Promise<HttpRequest>>();

/** A view of a webhook with its body, if its key needs that and no parser has read it. */
export function previewWebhook(
  rules: HandlerRules,
  request: HttpRequest,
): Promise<HttpRequest> | undefined {
  if (!keyNeedsWebhookBody(rules)) return undefined;
  // No parser takes the text/plain of SNS, or the +json of CloudEvents, unless the app adds one.
  const preview =
    previews.get(request) ??
    previewBody(request, rules.settings.maxRequestSize, /^text\/plain$|\+json$/);
  if (preview) previews.set(request, preview);
  return preview;
}

function keyNeedsWebhookBody({ settings, webhook }: HandlerRules): boolean {
  const sender = webhook?.sender;
  return sender !== undefined && !(sender.hasIdInHeader && settings.key === sender.id);
}

/** To check a signature, an app often keeps the body as text or bytes. This view has its fields. */
function withParsedBody(request: HttpRequest): HttpRequest {
  return Object.create(request, { body: { value: parseBody(request) } }) as HttpRequest;
}

function parseBody(request: HttpRequest): WebhookRequest['body'] {
  const { body, rawBody } = request;
  const isText = (value: unknown): value is string | Buffer =>
    typeof value === 'string' || Buffer.isBuffer(value);
  // Express 4 sets the body to `{}` when no parser has taken it.
  const sent = isText(body) || Object.keys(fieldsOf(body)).length > 0 ? body : (rawBody ?? body);
  if (!isText(sent)) return fieldsOf(sent);
  return mediaTypeOf(request) === FORM_TYPE ? parseForm(String(sent)) : parseJson(String(sent));
}
