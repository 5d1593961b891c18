import { IdempotencyConfigError } from '../../core/options/config.error.js';
import type { IdempotentOptions } from '../../core/options/options.js';
import { checkOptions } from '../../core/options/options.schema.js';
import { routeOf } from '../../http/route.js';
import { BATCH_ADVICE, BATCH_WARNING } from '../../messaging/consumers/consumer.js';
import { consumerOf } from '../../messaging/consumers/index.js';
import type { Runtime } from '../../core/runtime.js';
import { declaredOn, inheritedBy, layersOf, methodOf, SKIP, type Member } from './declarations.js';
import type { Handler } from './handler.js';
import {
  allMetadataOf,
  httpMethodOf,
  isEventHandler,
  isGrpcStreamCall,
  isHostBound,
  isEventStream,
  isMessageHandler,
  returnTypeOf,
  routePatternOf,
  styleOf,
  type Role,
} from '../internals/metadata.js';

const UNSUPPORTED = {
  gateway:
    'A WebSocket gateway handler is not supported. Call IdempotencyService.execute() inside it instead.',
  query: 'Of GraphQL resolvers, only mutations are supported. Remove the decorator.',
};

/** Works out whether and how a method is protected. What could never work stops the boot. */
export function planHandler(
  runtime: Runtime,
  member: Member,
  role: Role,
  className = member.host.name,
): Handler | undefined {
  const { host, owner, name: methodName } = member;
  const name = `${className}.${methodName}`;
  const ofClass = inheritedBy(host.prototype as object);
  const ofMethod = inheritedBy(owner, methodName);
  const layers = [...layersOf(ofClass), ...layersOf(ofMethod)];
  const warnOrStop = runtime.configuration.warnOrRefuse(layers, name);
  // A plain method is protected by its wrapper, which an override does not inherit.
  const isDecorated =
    layersOf(role === 'method' ? declaredOn(owner, methodName) : ofMethod).length > 0;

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
    if (role === 'method' && layersOf(ofMethod).length > 0) {
      warnOrStop(
        `${name} overrides an @Idempotent() method, so only what it calls through super is protected. ` +
          'Mark it @Idempotent(), or @SkipIdempotency() if that is intended.',
      );
    }
    return undefined;
  }

  checkLayers(name, layersOf(ofClass), layers);
  const method = methodOf(member);
  if (role === 'http' && layers.length > 0 && isMessageHandler(method)) {
    throw misplaced(
      name,
      'It is both a route and a message handler. Give each a method of its own.',
    );
  }
  if (isGrpcStreamCall(method)) {
    warnOrStop(
      `${name} is not protected, because a @GrpcStreamCall() handler answers through its call, where ` +
        'the result cannot be recorded. Call IdempotencyService.execute() inside it instead.',
    );
    return undefined;
  }
  const isRoute = role === 'http';
  const pattern = isRoute ? routePatternOf(host, method) : undefined;
  const rules = runtime.rulesFor(name, { source: role, route: pattern }, layers);
  const consumer = role === 'method' ? consumerOf(allMetadataOf(owner, methodName)) : undefined;
  const handler: Handler = {
    ...rules,
    member,
    warnOrStop,
    // A getter, since a library's connection may be a provider that does not exist yet.
    get usesTransactions() {
      return rules.settings.transactional === true || runtime.transactor.mayFindTransactions;
    },
    route: isRoute ? routeOf(rules, styleOf(host, methodName), runtime) : undefined,
    isHostBound: isHostBound(host, method),
    isEvent: role === 'message' ? isEventHandler(method) : (consumer?.isEvent ?? false),
    consumer,
  };

  if (role === 'method') checkMethod(handler);
  return role !== 'http' || isProtectable(handler, isDecorated, layers.length > 0)
    ? handler
    : undefined;
}

function checkLayers(
  handler: string,
  ofClass: IdempotentOptions[],
  layers: IdempotentOptions[],
): void {
  for (const layer of layers) checkOptions('handler', layer, handler);
  const value = ofClass.find((layer) => layer.process !== undefined)?.process;
  if (value === undefined) return;
  const fix =
    "Write it on each method. On the class, it would make its handlers replay each other's results.";
  throw new IdempotencyConfigError('INVALID_OPTION', { option: 'process', value, handler, fix });
}

function checkMethod({ name, member, settings, consumer, warnOrStop }: Handler): void {
  if (consumer?.isBatch) {
    if (settings.key === undefined) throw misplaced(name, `A batch has no key. ${BATCH_ADVICE}`);
    warnOrStop(`${name} ${BATCH_WARNING}`);
  }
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
  const { name, settings, member, warnOrStop } = handler;
  const method = methodOf(member);
  const httpMethod = httpMethodOf(method);
  if (httpMethod !== 'ALL' && !settings.methods.includes(httpMethod)) {
    if (isDecorated) {
      warnOrStop(
        `@Idempotent() on ${name} does nothing, since ${httpMethod} is not in methods (${settings.methods.join(', ')}).`,
      );
    }
    return false;
  }
  if (isEventStream(method)) {
    if (isDecorated) {
      throw misplaced(name, 'An event stream cannot be replayed. Remove the decorator.');
    }
    warnOrStop(`${name} is an event stream, which is not protected. Mark it @SkipIdempotency().`);
    return false;
  }
  if (settings.header !== false || settings.key !== undefined) return true;
  if (!hasOptions) {
    throw missingKey(
      name,
      "With routes: 'all', set a header, or mark the route @SkipIdempotency().",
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
