import type { ExecutionContext } from '@nestjs/common';
import type { Class } from '../../codecs/codec.js';
import type { ConsumerHost } from '../../messaging/consumers/consumer.js';
import { IdempotencyConfigError } from '../../options/config.error.js';
import { merge } from '../../options/settings.js';
import type { Runtime } from '../../runtime.js';
import { metadata, roleOf } from '../internals/metadata.js';
import { inheritedBy, optionLayersOf, listMembers, methodOf, type Member } from './declarations.js';
import { checkClass, misplaced, planHandler, type Handler } from './handler.js';

/** Metadata rather than the function's identity, which other libraries' wrappers change. */
const METHOD_NAME = Symbol('idempotency method name');

const BOUND = 'bound ';

const REAL = Symbol('idempotency registry');

type Callback = ReturnType<ExecutionContext['getHandler']>;

/**
 * Where the module is not imported, a testing module's `useMocker` makes up a registry. Not
 * `instanceof`, which a stub of the class passes.
 */
export function isMock(registry: HandlerRegistry): boolean {
  return registry.mark !== REAL;
}

/** The protected handlers of one app. */
export class HandlerRegistry {
  readonly mark: symbol = REAL;
  readonly handlers: Handler[] = [];
  /** Unset if a test has replaced it. */
  globalInterceptor?: object;
  /** Kept for each app, since another app may bind the inner interceptor to the same class later. */
  private readonly withoutInnerInterceptors = new Set<Handler>();
  private readonly classes = new Map<Class, Map<string, Handler> | undefined>();
  /** A cache for `find`, which every request calls. Reading metadata is slow. */
  private readonly byCallback = new Map<Class, WeakMap<Callback, Handler | undefined>>();
  private readonly overridden: Handler[] = [];
  /** The handlers whose process is a default or is inherited, so that two could share it by accident. */
  private readonly byImplicitProcess = new Map<string, Handler>();

  constructor(
    readonly runtime: Runtime,
    readonly providers: ConsumerHost['providers'],
  ) {}

  /** Plans a class's handlers, once. */
  add(host: Class, isController: boolean, modulePath?: string): Map<string, Handler> | undefined {
    if (this.classes.has(host)) return this.classes.get(host);

    const planned = new Map<string, Handler>();
    for (const member of listMembers(host)) {
      const role = roleOf(methodOf(member), isController);
      const handler = planHandler(this.runtime, member, role, { modulePath });
      if (!handler) continue;
      this.reserveProcess(handler);
      Reflect.defineMetadata(METHOD_NAME, member.name, methodOf(member));
      planned.set(member.name, handler);
    }
    if (planned.size === 0) this.refuseIdleDecorator(host, isController);
    else checkClass(host, [...planned.values()]);
    for (const handler of planned.values()) {
      this.handlers.push(handler);
      const { source, process } = handler.origin;
      if (source === 'message' || handler.consumer) this.runtime.eventProcesses.add(process);
      this.runtime.handlers.push({
        name: handler.name,
        ...handler.origin,
        config: handler.snapshot,
      });
    }
    this.classes.set(host, planned.size > 0 ? planned : undefined);
    if (planned.size > 0) this.byCallback.set(host, new WeakMap());
    return this.classes.get(host);
  }

  /** The handler that Nest is about to call, if it is protected. */
  find(context: ExecutionContext): Handler | undefined {
    const [host, callback] = [context.getClass(), context.getHandler()];
    const known = this.byCallback.get(host);
    if (known?.has(callback) === false) known.set(callback, this.identify(host, callback));
    const handler = known?.get(callback);
    // Under `routes: 'all'`, a route's method may be a message handler too, which is not protected.
    return handler?.route && context.getType() !== 'http' ? undefined : handler;
  }

  noteGlobalInterceptor(interceptor: object): void {
    this.globalInterceptor = interceptor;
  }

  /** Whether a route has interceptors inside the global one. If it has none, that one makes the claim. */
  hasInnerInterceptors(handler: Handler): boolean {
    return !this.withoutInnerInterceptors.has(handler);
  }

  noteNoInnerInterceptors(handler: Handler): void {
    this.withoutInnerInterceptors.add(handler);
  }

  /**
   * Nest calls a controller's own property in the place of its method, and finds no decorator on it.
   * A request-scoped controller has no instance yet, so its source is read instead.
   */
  refuseReplacedMethods(host: Class, controller: object | undefined): void {
    for (const [name, handler] of this.classes.get(host) ?? []) {
      const isReplaced = controller
        ? metadata(METHOD_NAME, Reflect.get(controller, name) as object) === undefined
        : String(host).replace(/\s/g, '').includes(`this.${name}=this.${name}.bind(`);
      if (isReplaced && handler.origin.source !== 'method') refuseReplaced(handler);
    }
  }

  /** The handler behind a decorated method. Classes of lazily loaded modules are planned here. */
  findMethod(member: Member): Handler | undefined {
    const handler = this.add(member.host, false)?.get(member.name);
    if (handler && (handler.member.owner === member.owner || handler.origin.source !== 'method')) {
      return handler;
    }
    return this.findOverridden(member);
  }

  private identify(host: Class, callback: Callback): Handler | undefined {
    const planned = this.classes.get(host);
    const handler = planned?.get(metadata(METHOD_NAME, callback) as string);
    // A helper that binds the methods of a request-scoped controller shows only now.
    if (!handler && callback.name.startsWith(BOUND)) {
      const bound = planned?.get(callback.name.slice(BOUND.length));
      if (bound) refuseReplaced(bound);
    }
    // A disabled handler still gets its transaction.
    return handler?.settings.enabled || handler?.usesTransactions ? handler : undefined;
  }

  /** Reached through `super`. Its name is `Subclass>Base.method`, so it shares no key with its caller. */
  private findOverridden(member: Member): Handler | undefined {
    const { host, owner, name } = member;
    const known = this.overridden.find(
      (other) =>
        other.member.host === host && other.member.owner === owner && other.member.name === name,
    );
    if (known || roleOf(methodOf(member), true) !== 'method') return known;

    const className = `${host.name}>${owner.constructor.name}`;
    // A declared process would be the caller's own, or be shared with the calls of other subclasses.
    const process = this.classes.get(host)?.has(name) ? `${className}.${name}` : undefined;
    const handler = planHandler(this.runtime, member, 'method', { className, process });
    if (!handler) return undefined;
    this.overridden.push(handler);
    return handler;
  }

  private reserveProcess(handler: Handler): void {
    const { name, origin, member, settings } = handler;
    const isInherited = member.owner !== member.host.prototype && settings.process !== undefined;
    if (!settings.enabled || !(isInherited || hasDefaultProcess(handler))) return;
    const other = this.byImplicitProcess.get(origin.process);
    if (other) {
      const fix =
        `${other.name} has the same process, ${origin.process}, so they would get each other's results. Give this handler a name of its own` +
        (isInherited
          ? ', in an override.'
          : `. If the store already has its keys, keep them with process: '${name}'.`);
      const fault = { option: 'process', value: settings.process, handler: name, fix };
      throw new IdempotencyConfigError('INVALID_OPTION', fault);
    }
    this.byImplicitProcess.set(origin.process, handler);
  }

  private refuseIdleDecorator(host: Class, isController: boolean): void {
    const layers = optionLayersOf(inheritedBy(host.prototype as object));
    const { enabled = true } = merge([this.runtime.configuration.options, ...layers]);
    if (layers.length === 0 || (isController && !enabled)) return;
    throw misplaced(
      host.name,
      'On a class it covers routes, message handlers and mutations, and this class has none to protect. ' +
        (isController ? 'Remove it.' : 'Put it on each method, with a key.'),
    );
  }
}

/** Whether its keys are stored under a default process. A header's key has no process. */
function hasDefaultProcess({ origin, settings }: Handler): boolean {
  return settings.process === undefined && (origin.source !== 'http' || settings.key !== undefined);
}

function refuseReplaced({ name, member, settings }: Handler): void {
  if (!settings.enabled) return;
  throw misplaced(
    name,
    `Its controller replaces it, as with this.${member.name} = this.${member.name}.bind(this), and Nest then ` +
      "ignores the method's guards and interceptors. Remove that, or keep the copy under another name.",
  );
}
