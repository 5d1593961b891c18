import type { Class } from '../../codecs/codec.js';
import { buildRoute, type Route } from '../../http/route.js';
import type { HandlerRules } from '../../identity/selectors.js';
import { routeName } from '../../identity/store-key.js';
import { CANNOT_PROTECT_BATCH, type Consumer } from '../../messaging/consumers/consumer.js';
import { findConsumer } from '../../messaging/consumers/index.js';
import { areManyPatterns } from '../../messaging/message.js';
import { IdempotencyConfigError } from '../../options/config.error.js';
import type { Subject } from '../../options/configuration.js';
import { checkOptions, merge, refuseIdleOptions, type Target } from '../../options/settings.js';
import type { ConfigSnapshot } from '../../options/snapshot.js';
import type { Runtime } from '../../runtime.js';
import {
  allMetadataOf,
  fieldNameOf,
  hostOf,
  httpMethodOf,
  isEventHandler,
  isEventStream,
  isGrpcStreamCall,
  isMessageHandler,
  patternsOf,
  returnTypeOf,
  routePatternOf,
  routeVariantOf,
  styleOf,
  type Role,
} from '../internals/metadata.js';
import {
  attemptIndexOf,
  declaredOn,
  inheritedBy,
  optionLayersOf,
  methodOf,
  SKIP,
  type Member,
} from './declarations.js';

/** A protected method of one app: its options, and what its other decorators say of it. */
export interface Handler extends HandlerRules {
  readonly runtime: Runtime;
  readonly member: Member;
  readonly snapshot: ConfigSnapshot;
  /** It is transactional, or may find itself inside a transaction of the app's. */
  readonly usesTransactions: boolean;
  /** On an HTTP handler. */
  readonly route?: Route;
  /** Its controller or its Fastify constraints have a `host`. */
  readonly isHostBound: boolean;
  /** A message handler that listens to several patterns, or to a wildcard. */
  readonly hasManyPatterns: boolean;
  /** A message handler whose result goes nowhere. */
  readonly isEvent: boolean;
  /** On a provider's method that a queue library calls. */
  readonly consumer?: Consumer;
}

const UNSUPPORTED = {
  gateway:
    'A WebSocket gateway handler is not supported. Call IdempotencyService.execute() inside it instead.',
  query: 'Of GraphQL resolvers, only mutations are supported. Remove the decorator.',
};

interface PlanOptions {
  readonly className?: string;
  /** What `RouterModule` puts before the controller's path. */
  readonly modulePath?: string;
  /** Replaces the declared `process`. */
  readonly process?: string;
}

/** Works out whether and how a method is protected. What could never work stops the boot. */
export function planHandler(
  runtime: Runtime,
  member: Member,
  role: Role,
  { className = member.host.name, modulePath, process }: PlanOptions = {},
): Handler | undefined {
  const { host, owner, name: methodName } = member;
  const name = `${className}.${methodName}`;
  const ofClass = inheritedBy(host.prototype as object);
  const ofMethod = inheritedBy(owner, methodName);
  const layers = [...optionLayersOf(ofClass), ...optionLayersOf(ofMethod)];
  const isEnabled = merge([runtime.configuration.options, ...layers]).enabled !== false;
  // A plain method is protected by its wrapper, which an override does not inherit.
  const isDecorated =
    optionLayersOf(role === 'method' ? declaredOn(owner, methodName) : ofMethod).length > 0;

  if (declaredOn(owner, methodName).length > 1) {
    throw misplaced(name, 'Give a method one @Idempotent() or one @SkipIdempotency().');
  }
  if (role === 'gateway' || role === 'query') {
    if (isDecorated) throw misplaced(name, UNSUPPORTED[role]);
    return undefined;
  }
  const coversAll =
    role === 'http' && runtime.configuration.options.routes === 'all' && ofClass.at(-1) !== SKIP;
  const isCovered =
    role !== 'method' && ofMethod.at(-1) !== SKIP && (layers.length > 0 || coversAll);
  if (!isDecorated && !isCovered) {
    if (role === 'method' && isEnabled && optionLayersOf(ofMethod).length > 0) {
      throw misplaced(
        name,
        'It overrides an @Idempotent() method, so only what it calls through super is protected. ' +
          'Mark it @Idempotent(), or @SkipIdempotency() if that is intended.',
      );
    }
    return undefined;
  }

  for (const layer of layers) checkOptions('handler', layer, name);
  const method = methodOf(member);
  if (role === 'http' && layers.length > 0 && isMessageHandler(method)) {
    throw misplaced(
      name,
      'It is both a route and a message handler. Give each a method of its own.',
    );
  }
  if (isGrpcStreamCall(method)) {
    if (!isEnabled) return undefined;
    throw misplaced(
      name,
      'A @GrpcStreamCall() handler answers through its call, where the result cannot be recorded. ' +
        'Mark it @SkipIdempotency(), and call IdempotencyService.execute() inside it.',
    );
  }

  const route = role === 'http' ? routePatternOf(host, method, modulePath) : undefined;
  const consumer =
    role === 'method'
      ? findConsumer(allMetadataOf(host, owner, methodName), methodName)
      : undefined;
  const isEvent = role === 'message' ? isEventHandler(method) : (consumer?.isEvent ?? false);
  const subject: Subject & { name: string } = {
    name,
    defaultProcess: route
      ? [routeName(route), ...routeVariantOf(host, method)].join(' ')
      : role === 'graphql'
        ? (fieldNameOf(method) ?? methodName)
        : undefined,
    hasWaitingSender: role === 'method' ? consumer?.isRequest : !isEvent,
    takesEvents: consumer ? !consumer.isRequest : isEvent,
    takesAttempt: attemptIndexOf(member) !== undefined,
  };
  const rules = runtime.rulesFor(subject, { source: role, route }, [...layers, { process }]);
  const handler: Handler = {
    ...rules,
    runtime,
    member,
    // A getter, since a library's connection may be a provider that does not exist yet.
    get usesTransactions() {
      return rules.settings.transactional === true || runtime.transactions.mayFindTransactions;
    },
    route: route ? buildRoute(rules, styleOf(host, methodName), runtime) : undefined,
    isHostBound: Boolean(hostOf(host, method)),
    hasManyPatterns: areManyPatterns(patternsOf(method)),
    isEvent,
    consumer,
  };
  if (role === 'method') checkMethod(handler);
  if (route && !isProtectable(handler, isDecorated, layers.length > 0)) return undefined;
  if (isEnabled) {
    for (const layer of optionLayersOf(ofMethod)) {
      refuseIdleOptions(layer, name, [targetOf(handler)]);
    }
    if (subject.defaultProcess === undefined) requireProcess(handler);
  }
  return handler;
}

/** Checks what a class's decorator says against all the handlers that it covers. */
export function checkClass(host: Class, handlers: Handler[]): void {
  const enabled = handlers.filter(({ settings }) => settings.enabled);
  for (const layer of optionLayersOf(inheritedBy(host.prototype as object))) {
    // An option on the class is idle only if no handler has a use for it.
    refuseIdleOptions(layer, host.name, enabled.map(targetOf));
    if (layer.process === undefined || handlers.length === 1) continue;
    const fix =
      "Write it on each method. On the class, it would make its handlers replay each other's results.";
    const fault = { option: 'process', value: layer.process, handler: host.name, fix };
    throw new IdempotencyConfigError('INVALID_OPTION', fault);
  }
}

function targetOf({ origin, settings, isEvent, consumer }: Handler): Target {
  return { source: consumer?.hasHeaders ? 'message' : origin.source, settings, isEvent };
}

/** A class's name changes with a rename or a minifier, and another service on the same store may have it too. */
function requireProcess({ name, member, settings, snapshot }: Handler): void {
  if (settings.process !== undefined || !snapshot.store.shared) return;
  const isInherited = member.owner !== member.host.prototype;
  const fix =
    "Its keys need a name that stays the same when its class is renamed or minified. Write one that no other handler or service uses, such as process: 'billing.refund'. " +
    `If the store already has its keys, keep them with process: '${name}'.` +
    (isInherited
      ? ' Since the method is inherited, write that in @Idempotent() on the subclass, or on an override if it has several.'
      : '');
  const fault = { option: 'process', value: undefined, handler: name, fix };
  throw new IdempotencyConfigError('INVALID_OPTION', fault);
}

function checkMethod({ name, member, settings, consumer }: Handler): void {
  if (consumer?.isBatch) throw misplaced(name, `It ${CANNOT_PROTECT_BATCH}`);
  if (settings.key === undefined && !consumer?.hasHeaders) {
    throw missingKey(
      name,
      'A method has no header to read. Write where its key is, such as key: (job: Job) => job.data.orderId.',
    );
  }
  // Object stands for any interface or union, which may be a promise.
  const returns = returnTypeOf(member.owner, member.name);
  if (returns !== undefined && returns !== 'Promise' && returns !== 'Object') {
    throw misplaced(name, `It returns ${returns}. Make the method async.`);
  }
}

function isProtectable(handler: Handler, isDecorated: boolean, hasOptions: boolean): boolean {
  const { name, settings, member } = handler;
  const method = methodOf(member);
  const httpMethod = httpMethodOf(method);
  if (httpMethod !== 'ALL' && !settings.methods.includes(httpMethod)) {
    if (!isDecorated || !settings.enabled) return false;
    throw misplaced(
      name,
      `${httpMethod} is not in methods (${settings.methods.join(', ')}). Add it there, or remove the decorator.`,
    );
  }
  if (isEventStream(method)) {
    if (!isDecorated && !settings.enabled) return false;
    const fix = isDecorated ? 'Remove the decorator.' : 'Mark it @SkipIdempotency().';
    throw misplaced(name, `An event stream cannot be replayed. ${fix}`);
  }
  if (settings.header !== false || settings.key !== undefined) return true;
  if (!hasOptions) {
    throw missingKey(
      name,
      "The module has header: false, so this route has no key. With routes: 'all', set a header, or mark the route @SkipIdempotency().",
    );
  }
  throw missingKey(name, "With header: false, write where the key is, such as key: 'body.id'.");
}

export function misplaced(handler: string, fix: string): IdempotencyConfigError {
  const value = Symbol('in a place where it cannot work');
  return new IdempotencyConfigError('INVALID_OPTION', {
    option: '@Idempotent()',
    value,
    handler,
    fix,
  });
}

function missingKey(handler: string, fix: string): IdempotencyConfigError {
  return new IdempotencyConfigError('INVALID_OPTION', {
    option: 'key',
    value: undefined,
    handler,
    fix,
  });
}
