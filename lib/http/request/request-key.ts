import { readKey, withoutRepeats, type Key } from '../../identity/keys.js';
import { acceptKey, select, type HandlerRules } from '../../identity/selectors.js';
import type { HttpRequest } from './request.js';
import { parseItem } from 'structured-headers';
import { refuse } from '../../errors.js';
import { parse as parseForm } from 'node:querystring';
import { fieldsOf, NO_ID, parseJson, type Delivery } from '../../identity/senders.js';
import { andThen, type MaybeAsync } from '../../maybe-async.js';
import { FORM_TYPE, mediaTypeOf, withBodyPreview } from './unread-body.js';

/** How Node, fetch and proxies join a header that was sent twice. */
const JOINT = ', ';
const QUOTED = /^"(?:\\.|[^"\\])*"$/;

/** The key in a header's value. The IETF draft's `"abc"` and a bare `abc` are one key. */
export function parseHeaderKey(header: string | string[] | undefined): string | undefined {
  if (header === undefined) return undefined;
  const value = withoutRepeats(Array.isArray(header) ? header.join(JOINT) : header);
  if (!/^[\x20-\x7e]*$/.test(value)) {
    throw refuse.keyInvalid('has characters that are not printable ASCII');
  }
  if (!value.includes(JOINT) || QUOTED.test(value)) return unquote(value);

  const [key = '', ...repeats] = value.split(JOINT).map(withoutRepeats).map(unquote);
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

/** Whether a request may have a key, or must. Any other passes through untouched. */
export function needsProtection({ settings, header }: HandlerRules, request: HttpRequest): boolean {
  if (!settings.enabled || !settings.methods.includes(request.method)) return false;
  const hasHeader = header !== undefined && request.headers[header] !== undefined;
  return hasHeader || settings.key !== undefined || settings.required;
}

/** The checked key from the header. It throws for one that is not usable. */
export function readHeaderKey(rules: HandlerRules, request: HttpRequest): Key | undefined {
  const sent = rules.header && parseHeaderKey(request.headers[rules.header]);
  return sent === undefined ? undefined : readKey(sent, rules.settings);
}

/** A stream can be previewed only once, and `willReplay` asks before the claim does. */
const previews = new WeakMap<HttpRequest, MaybeAsync<HttpRequest>>();

/** The key of a webhook that has a `sender`, or undefined if this delivery runs with none. */
export function keyOfDelivery(
  rules: HandlerRules,
  request: HttpRequest,
  context: unknown,
): MaybeAsync<Key | undefined> {
  const { settings, webhook } = rules;
  const needsBody = !webhook?.sender?.hasIdInHeader || settings.key !== webhook.sender.id;
  return andThen(needsBody ? withBody(request, settings.maxRequestSize) : request, (view) => {
    const delivery = view as Delivery;
    if (webhook?.sender?.isHandshake?.(delivery)) return undefined;
    return andThen(select(rules, 'key', [delivery, context]), (id) => acceptId(rules, id));
  });
}

function withBody(request: HttpRequest, limit: number): MaybeAsync<HttpRequest> {
  // No parser takes the text/plain of SNS, or the +json of CloudEvents, unless the app adds one.
  const readable =
    previews.get(request) ?? withBodyPreview(request, limit, /^text\/plain$|\+json$/);
  previews.set(request, readable);
  return andThen(
    readable,
    (view) => Object.create(view, { body: { value: parsedBody(view) } }) as HttpRequest,
  );
}

/** To check a signature, an app often keeps the body as text or bytes. */
function parsedBody(request: HttpRequest): Delivery['body'] {
  const { body, rawBody } = request;
  const isText = (value: unknown): value is string | Buffer =>
    typeof value === 'string' || Buffer.isBuffer(value);
  // Express 4 sets the body to `{}` when no parser has taken it.
  const sent = isText(body) || Object.keys(fieldsOf(body)).length > 0 ? body : (rawBody ?? body);
  if (!isText(sent)) return fieldsOf(sent);
  return mediaTypeOf(request) === FORM_TYPE ? parseForm(String(sent)) : parseJson(String(sent));
}

function acceptId(rules: HandlerRules, id: unknown): Key | undefined {
  const { name, settings, webhook, log } = rules;
  if (id === NO_ID) {
    log.warnOnce(
      `The sender '${webhook?.name}' gives some deliveries to ${name} no id, so those run each time that they come.`,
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
  // Nobody could shorten the ids of a batch, so a long key is hashed, as an event's is.
  return acceptKey(rules, id, true);
}
