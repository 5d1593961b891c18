import { isPromise } from '../../maybe-async.js';
import type { Mount } from '../plain-route.js';
import { getRequestState } from '../request/request-state.js';
import type { HttpRequest } from '../request/request.js';
import { isGone } from '../response/connection.js';
import { declaredEarly, refuseEarlyRoutes, type RouteTree } from './fastify-early-routes.js';
import { addCaptureHook, type FastifyReply, type OnSendHooks } from './fastify.adapter.js';

/** A plugin for `fastify.register()`. */
export type IdempotencyPlugin = (instance: object) => Promise<void>;

interface ClaimedRoute {
  readonly constraints: string[];
}

type RouteConfig = Partial<Record<symbol, ClaimedRoute>>;

interface FastifyRequest extends HttpRequest {
  readonly is404: boolean;
  readonly routeOptions: { readonly url?: string; readonly config?: RouteConfig };
  /** Where the early releases of Fastify 4 have the config. */
  readonly routeConfig?: RouteConfig;
  readonly signal?: AbortSignal;
}

type PreHandler = (request: FastifyRequest, reply: object, done: (error?: unknown) => void) => void;

type ThenableReply = FastifyReply & { then(...callbacks: unknown[]): unknown };

type Handler = (this: unknown, request: FastifyRequest, reply: ThenableReply) => unknown;

interface RouteOptions {
  handler: Handler;
  preHandler?: PreHandler | PreHandler[];
  config?: object;
  readonly constraints?: object;
}

interface Hooks {
  addHook(name: 'preHandler', hook: PreHandler): unknown;
  addHook(name: 'onRoute', hook: (route: RouteOptions) => void): unknown;
}

export function createPlugin({ protect, settings }: Mount): IdempotencyPlugin {
  const methods = settings.enabled ? settings.methods : [];
  const hasClaim = Symbol('idempotency route hook');
  const claimOf = ({ routeOptions, routeConfig }: FastifyRequest): ClaimedRoute | undefined =>
    (routeOptions.config ?? routeConfig)?.[hasClaim];
  const claim: PreHandler = (request, response, next) =>
    protect({
      request,
      response,
      next,
      pattern: request.routeOptions.url,
      constraints: claimOf(request)?.constraints,
      hasTimedOut: () =>
        Reflect.get(request.raw ?? {}, 'timedout') === true || hasTimedOut(request),
    });

  // Unlike `onRoute`, a hook of the instance also reaches the routes that were declared before it.
  const onEarlyRoute: PreHandler = (request, reply, done) => {
    const { is404, routeOptions, method } = request;
    if (is404 || claimOf(request)) done();
    // In case the boot has missed it: a replay here would skip the route's own sign-in.
    else if (methods.includes(method)) done(declaredEarly(`${method} ${routeOptions.url}`));
    // This claims nothing, and gives the handler its attempt.
    else claim(request, reply, done);
  };

  const plugin: IdempotencyPlugin = (instance) => {
    const hooks = instance as Hooks;
    refuseEarlyRoutes(instance as RouteTree, methods);
    addCaptureHook(instance as OnSendHooks);
    // Last among a route's own hooks, so that those which sign the user in have run.
    hooks.addHook('onRoute', (route) => {
      route.preHandler = [route.preHandler ?? [], claim].flat();
      route.handler = notingSuccess(route.handler);
      const constraints = Object.entries(route.constraints ?? {}).map((pair) => pair.join('='));
      route.config = { ...route.config, [hasClaim]: { constraints: constraints.sort() } };
    });
    hooks.addHook('preHandler', onEarlyRoute);
    return Promise.resolve();
  };
  // What fastify-plugin sets, so that the hooks reach the instance that registers this.
  return Object.assign(plugin, {
    [Symbol.for('skip-override')]: true,
    [Symbol.for('fastify.display-name')]: 'nestjs-idempotency',
    [Symbol.for('plugin-meta')]: { name: 'nestjs-idempotency', fastify: '>=4.18.0' },
  });
}

/** Once a request has timed out or its client has gone, what Fastify sends no longer shows how the handler has ended. */
function notingSuccess(handler: Handler): Handler {
  return function (request, reply) {
    const holder = getRequestState(request)?.holder;
    if (!holder) return handler.call(this, request, reply);
    const { raw } = reply;
    const [send, then] = [reply.send.bind(reply), reply.then.bind(reply)];
    const noteLateAnswer = (payload: unknown): void => {
      if (raw.headersSent && hasTimedOut(request) && !(payload instanceof Error)) {
        holder.resultWasDiscarded();
      }
    };
    let awaitsReply = false;
    reply.send = (payload): unknown => (noteLateAnswer(payload), send(payload));
    reply.then = (...callbacks): unknown => ((awaitsReply = true), then(...callbacks));

    const result = handler.call(this, request, reply);
    if (!isPromise(result)) return result;
    return Promise.resolve(result).then((payload) => {
      const isUnanswered = payload === undefined && !reply.sent && !raw.headersSent && isGone(raw);
      // It answers from a callback. A hang-up has ended its wait, and Fastify 4 would now send an empty 200 for it.
      if (awaitsReply) return isUnanswered ? new Promise(() => undefined) : payload;
      if (isUnanswered) reply.send();
      else noteLateAnswer(payload);
      return payload;
    });
  };
}

function hasTimedOut({ signal }: FastifyRequest): boolean {
  return (signal?.reason as { code?: unknown } | undefined)?.code === 'FST_ERR_HANDLER_TIMEOUT';
}
