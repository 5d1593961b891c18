import { misuse } from '../../core/errors.js';
import type { Mount } from '../mount.js';
import type { HttpRequest } from '../request/request.js';
import { addCaptureHook, type OnSendHooks } from './fastify-hook.js';

/** A plugin for `fastify.register()`. */
export type IdempotencyPlugin = (instance: object) => Promise<void>;

interface FastifyRequest extends HttpRequest {
  readonly is404: boolean;
  readonly routeOptions: { readonly url?: string; readonly config: Record<symbol, unknown> };
  readonly signal?: AbortSignal;
}

type PreHandler = (request: FastifyRequest, reply: object, done: (error?: unknown) => void) => void;

interface RouteOptions {
  preHandler?: PreHandler | PreHandler[];
  config?: object;
}

interface Fastify {
  addHook(name: 'preHandler', hook: PreHandler): unknown;
  addHook(name: 'onRoute', hook: (route: RouteOptions) => void): unknown;
  addHook(name: 'onReady', hook: (done: (error?: Error) => void) => void): unknown;
  printRoutes(options: { method: string; includeHooks: true }): string;
}

let plugins = 0;

export function pluginOf({ protect, settings }: Mount): IdempotencyPlugin {
  const methods = settings.enabled ? settings.methods : [];
  const id = `idempotency${++plugins}`;
  const hasClaim = Symbol(id);

  const claim: PreHandler = (request, response, next) =>
    protect({
      request,
      response,
      next,
      pattern: request.routeOptions.url,
      hasTimedOut: () =>
        Reflect.get(request.raw ?? {}, 'timedout') === true ||
        (request.signal?.reason as { code?: string } | undefined)?.code ===
          'FST_ERR_HANDLER_TIMEOUT',
    });

  // Unlike `onRoute`, a hook of the instance also reaches the routes that were declared before it.
  const guard: PreHandler = ({ is404, routeOptions, method }, _reply, done) =>
    is404 || routeOptions.config[hasClaim] || !methods.includes(method)
      ? done()
      : done(declaredEarly(method));
  // The names of its hooks are all that Fastify tells of such a route before its first request.
  Object.defineProperty(claim, 'name', { value: `${id}Claim` });
  Object.defineProperty(guard, 'name', { value: `${id}Guard` });
  const lacksClaim = (hooks: string): boolean =>
    hooks.includes(guard.name) && !hooks.includes(claim.name);

  const plugin: IdempotencyPlugin = (instance) => {
    const fastify = instance as Fastify;
    addCaptureHook(instance as OnSendHooks);
    // Last among a route's own hooks, so that those which sign the user in have run.
    fastify.addHook('onRoute', (route) => {
      route.preHandler = [route.preHandler ?? [], claim].flat();
      route.config = { ...route.config, [hasClaim]: true };
    });
    fastify.addHook('preHandler', guard);
    fastify.addHook('onReady', (done) => {
      const missed = methods.find((method) =>
        fastify.printRoutes({ method, includeHooks: true }).split('\n').some(lacksClaim),
      );
      done(missed === undefined ? undefined : declaredEarly(missed));
    });
    return Promise.resolve();
  };
  // What fastify-plugin sets, so that the hooks reach the instance that registers this.
  return Object.assign(plugin, {
    [Symbol.for('skip-override')]: true,
    [Symbol.for('fastify.display-name')]: 'nestjs-idempotency',
  });
}

function declaredEarly(method: string): Error {
  return misuse(
    `A ${method} route was declared before the idempotency plugin had loaded, so it cannot be protected. ` +
      'Write `await fastify.register(idempotency.fastify())` before you declare routes.',
  );
}
