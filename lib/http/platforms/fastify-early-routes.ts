// `onRoute` misses the routes that were declared before a plugin, and Fastify tells of them only in `printRoutes`.
import { misuse } from '../../errors.js';

type Done = (error?: Error) => void;

export interface RouteTree {
  addHook(name: 'onReady', hook: (done: Done) => void): unknown;
  addHook(name: 'onRequestAbort', hook: (request: unknown, done: Done) => void): unknown;
  printRoutes(options: { method: string; includeHooks: true }): string;
}

/** `name` is as in `POST /orders`, and `hooks` is text with the names of its hooks. */
interface PrintedRoute {
  readonly name: string;
  /** Tells it from a route of the same name, as when Fastify 4 prints two patterns of hosts alike. */
  readonly id: string;
  hooks: string;
}

let marks = 0;

/** Stops the boot if this instance, or a child, already has a route with one of these methods. */
export function refuseEarlyRoutes(fastify: RouteTree, methods: readonly string[]): void {
  const routes = (): PrintedRoute[] => methods.flatMap((method) => readRoutes(fastify, method));
  const early = new Set(routes().map(({ id }) => id));
  if (early.size === 0) return;

  // The tree has the routes of every instance. A hook marks ours, and tracers do not rename this kind.
  const mark = (_request: unknown, done: Done): void => done();
  Object.defineProperty(mark, 'name', { value: `idempotency${++marks}Mark` });
  fastify.addHook('onRequestAbort', mark);
  fastify.addHook('onReady', (done) => {
    const missed = routes().find(({ id, hooks }) => early.has(id) && hooks.includes(mark.name));
    done(missed && declaredEarly(missed.name));
  });
}

export function declaredEarly(route: string): Error {
  return misuse(
    `The route ${route} was declared before the idempotency plugin had loaded, so it cannot be protected. ` +
      'Write `await fastify.register(idempotency.fastify())` before it. To leave it out, register the plugin in a child instance.',
  );
}

/** A branch of the tree has a piece of the path. Then come `(POST)` and any constraints, and a line for each kind of hook. */
function readRoutes(fastify: RouteTree, method: string): PrintedRoute[] {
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
