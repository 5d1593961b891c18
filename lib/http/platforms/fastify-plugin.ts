import type { WarnOrRefuse } from '../../core/strict.js';
import type { Protect } from '../plain-route.js';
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

interface Hooks {
  addHook(name: 'preHandler', hook: PreHandler): unknown;
  addHook(name: 'onRoute', hook: (route: RouteOptions) => void): unknown;
}

export function pluginOf(protect: Protect, warnOrRefuse: WarnOrRefuse): IdempotencyPlugin {
  const hasOwnHook = Symbol('idempotency route hook');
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

  const plugin: IdempotencyPlugin = (instance) => {
    const hooks = instance as Hooks;
    addCaptureHook(instance as OnSendHooks);
    // Last among a route's own hooks, so that those which sign the user in have run.
    hooks.addHook('onRoute', (route) => {
      route.preHandler = [route.preHandler ?? [], claim].flat();
      route.config = { ...route.config, [hasOwnHook]: true };
    });
    // `onRoute` misses the routes that were declared before this plugin was loaded.
    hooks.addHook('preHandler', (request, reply, done) => {
      if (request.is404 || request.routeOptions.config[hasOwnHook]) return done();
      warnOrRefuse(
        'Some routes were declared before the idempotency plugin had loaded, so their replays skip their own preHandler ' +
          'hooks, such as a sign-in. Await fastify.register() before you declare them.',
      );
      claim(request, reply, done);
    });
    return Promise.resolve();
  };
  // What fastify-plugin sets, so that the hooks reach the instance that registers this.
  return Object.assign(plugin, {
    [Symbol.for('skip-override')]: true,
    [Symbol.for('fastify.display-name')]: 'nestjs-idempotency',
  });
}
