import { isThenable } from '../../callbacks.js';
import { misuse } from '../../errors.js';
import type { Mount } from '../plain-route.js';
import { getRequestState } from '../request/request-state.js';
import type { HttpRequest } from '../request/request.js';
import { isGone } from '../response/connection.js';
import { addCaptureHook, type FastifyReply, type OnSendHooks } from './fastify.adapter.js';

/**
 * A plugin for `fastify.register()`. It covers the routes of that instance and of its children, and
 * looks the key up after a route's own `preHandler` hooks. The limits of `IdempotencyMiddleware` apply.
 *
 * Await it before you declare routes or add `onSend` hooks. **If another plugin adds a sign-in to each
 * route from an `onRoute` hook, register that one first**, or replays skip its sign-in.
 *
 * After Fastify's `handlerTimeout`, Fastify discards the handler's late answer, so retries get a 410.
 */
export type IdempotencyPlugin = (instance: object) => Promise<void>;

/** What the plugin adds to the config of each route that it protects. */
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

type Done = (error?: unknown) => void;

type PreHandler = (request: FastifyRequest, reply: object, done: Done) => void;

type ThenableReply = FastifyReply & { then(...callbacks: unknown[]): unknown };

type RouteHandler = (this: unknown, request: FastifyRequest, reply: ThenableReply) => unknown;

interface RouteOptions {
  handler: RouteHandler;
  preHandler?: PreHandler | PreHandler[];
  config?: object;
  readonly constraints?: object;
}

interface FastifyInstance {
  printRoutes(options: { method: string; includeHooks: true }): string;
  addHook(name: 'onReady', hook: (done: Done) => void): unknown;
  addHook(name: 'onRequestAbort', hook: (request: unknown, done: Done) => void): unknown;
  addHook(name: 'preHandler', hook: PreHandler): unknown;
  addHook(name: 'onRoute', hook: (route: RouteOptions) => void): unknown;
}

export function createPlugin({ protect, settings }: Mount): IdempotencyPlugin {
  const methods = settings.enabled ? settings.methods : [];
  const claimed = Symbol('idempotency route hook');
  const findClaimed = ({ routeOptions, routeConfig }: FastifyRequest): ClaimedRoute | undefined =>
    (routeOptions.config ?? routeConfig)?.[claimed];
  const claim: PreHandler = (request, response, next) =>
    protect({
      request,
      response,
      next,
      pattern: request.routeOptions.url,
      constraints: findClaimed(request)?.constraints,
      hasTimedOut: () => hasTimedOut(request),
    });

  // Unlike `onRoute`, a hook of the instance also reaches the routes that were declared before it.
  const onEarlyRoute: PreHandler = (request, reply, done) => {
    const { is404, routeOptions, method } = request;
    if (is404 || findClaimed(request)) done();
    // In case the boot has missed it: a replay here would skip the route's own sign-in.
    else if (methods.includes(method)) done(declaredEarly(`${method} ${routeOptions.url}`));
    // This claims nothing, and gives the handler its attempt.
    else claim(request, reply, done);
  };

  const plugin: IdempotencyPlugin = (instance) => {
    const fastify = instance as FastifyInstance;
    refuseEarlyRoutes(fastify, methods);
    addCaptureHook(instance as OnSendHooks);
    // Last among a route's own hooks, so that those which sign the user in have run.
    fastify.addHook('onRoute', (route) => {
      route.preHandler = [route.preHandler ?? [], claim].flat();
      route.handler = watchHandler(route.handler);
      const constraints = Object.entries(route.constraints ?? {}).map((pair) => pair.join('='));
      route.config = { ...route.config, [claimed]: { constraints: constraints.sort() } };
    });
    fastify.addHook('preHandler', onEarlyRoute);
    return Promise.resolve();
  };
  // What fastify-plugin sets, so that the hooks reach the instance that registers this.
  return Object.assign(plugin, {
    [Symbol.for('skip-override')]: true,
    [Symbol.for('fastify.display-name')]: 'nestjs-idempotency',
    [Symbol.for('plugin-meta')]: { name: 'nestjs-idempotency', fastify: '>=4.18.0' },
  });
}

/**
 * Wraps a handler to learn that it has succeeded. Once a request has timed out or its client has gone,
 * Fastify sends nothing that would show it.
 */
function watchHandler(handler: RouteHandler): RouteHandler {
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
    // Not assigned directly. V8 would keep such functions, and all that they hold, until a full garbage collection.
    const watchedSend: typeof reply.send = (payload) => (noteLateAnswer(payload), send(payload));
    const watchedThen: typeof reply.then = (...callbacks) => (
      (awaitsReply = true),
      then(...callbacks)
    );
    reply.send = watchedSend;
    reply.then = watchedThen;

    const result = handler.call(this, request, reply);
    if (!isThenable(result)) return result;
    return Promise.resolve(result).then((payload) => {
      const isUnanswered = payload === undefined && !reply.sent && !raw.headersSent && isGone(raw);
      // The handler returned `reply`, to answer from a callback. A hang-up resolves that, and Fastify 4 would then
      // send an empty 200, which would be recorded. So never resolve.
      if (awaitsReply) return isUnanswered ? new Promise(() => undefined) : payload;
      if (isUnanswered) reply.send();
      else noteLateAnswer(payload);
      return payload;
    });
  };
}

/** Whether Fastify's own `handlerTimeout` has fired. */
function hasTimedOut({ signal }: FastifyRequest): boolean {
  return (signal?.reason as { code?: unknown } | undefined)?.code === 'FST_ERR_HANDLER_TIMEOUT';
}

/** A route as `printRoutes` shows it. */
interface PrintedRoute {
  /** Such as `POST /orders`. */
  readonly name: string;
  /** Tells it from a route of the same name, as when Fastify 4 prints two patterns of hosts alike. */
  readonly id: string;
  /** Text with the names of its hooks. */
  hooks: string;
}

let marks = 0;

/**
 * Stops the boot if this instance, or a child, already has a route with one of these methods.
 * `onRoute` misses such routes, and Fastify tells of them only in `printRoutes`.
 */
function refuseEarlyRoutes(fastify: FastifyInstance, methods: readonly string[]): void {
  const routes = (): PrintedRoute[] => methods.flatMap((method) => readRoutes(fastify, method));
  const early = new Set(routes().map(({ id }) => id));
  if (early.size === 0) return;

  // The tree has the routes of every instance. A hook's name marks ours. Tracers rename most hooks, but not this kind.
  const mark = (_request: unknown, done: Done): void => done();
  Object.defineProperty(mark, 'name', { value: `idempotency${++marks}Mark` });
  fastify.addHook('onRequestAbort', mark);
  fastify.addHook('onReady', (done) => {
    const missed = routes().find(({ id, hooks }) => early.has(id) && hooks.includes(mark.name));
    done(missed && declaredEarly(missed.name));
  });
}

function declaredEarly(route: string): Error {
  return misuse(
    `The route ${route} was declared before the idempotency plugin had loaded, so it cannot be protected. ` +
      'Write `await fastify.register(idempotency.fastify())` before it. To leave it out, register the plugin in a child instance.',
  );
}

/** A branch of the tree has a piece of the path. Then come `(POST)` and any constraints, and a line for each kind of hook. */
function readRoutes(fastify: FastifyInstance, method: string): PrintedRoute[] {
  const routes: PrintedRoute[] = [];
  const path: string[] = [];
  for (const line of fastify.printRoutes({ method, includeHooks: true }).split('\n')) {
    const [text = '', constraints] = line.split(` (${method})`);
    const [, indent, piece = ''] = /^(.*)[├└]── (.*)/.exec(text) ?? [];
    // A parameter that a later route calls by another name becomes `:id|:orderId`.
    if (indent !== undefined) path.splice(indent.length / 4, Infinity, piece.replace(/\|:.*/, ''));
    const last = routes.at(-1);
    if (constraints !== undefined) {
      const url = path.join('').replace('(empty root node)', '');
      const name = `${method} ${url}${constraints}`;
      const twins = routes.filter((route) => route.name === name).length;
      routes.push({ name, id: `${name} ${twins}`, hooks: '' });
    } else if (last) last.hooks += line;
  }
  return routes;
}
