// HTTP behaviour does not depend on the store, so these all use the default one.
import { describe } from '@jest/globals';
import {
  ADAPTERS,
  startApp,
  startRoute,
  type AdapterName,
  type AppSpec,
  type PortableSpec,
  type RouteSpec,
} from './apps.js';
import { PLAIN_SERVERS, startPlainRoute } from './plain.js';

type Route = Awaited<ReturnType<typeof startRoute>>;

/** A Nest app on one adapter. */
export interface Stack {
  adapter: AdapterName;
  app: (spec: AppSpec) => ReturnType<typeof startApp>;
  route: (handle: (given) => unknown, spec?: RouteSpec) => Promise<Route>;
}

/** Any server, with Nest or without. */
export interface Server {
  isNest: boolean;
  isFastify: boolean;
  /** A pattern for what a warning calls the handler. */
  handlerName: string;
  route: (
    handle: (given) => unknown,
    spec?: PortableSpec,
  ) => Promise<Omit<Route, 'app' | 'service'> & { service: Pick<Route['service'], 'inspect'> }>;
}

function eachAdapter(style: RouteSpec, suite: (stack: Stack) => void) {
  describe.each(ADAPTERS)('with Nest on %s', (adapter) =>
    suite({
      adapter,
      app: (spec) => startApp(adapter, spec),
      route: (handle, spec) => startRoute(adapter, handle, { ...style, ...spec }),
    }),
  );
}

/** Runs a suite on both adapters: with no `@Res()`, and with a passthrough one, which ends differently. */
export function eachStack(suite: (stack: Stack) => void) {
  eachAdapter({}, suite);
  describe('under @Res({ passthrough: true })', () => eachAdapter({ passthrough: true }, suite));
}

/** Runs a suite that needs nothing of Nest's on every stack, and on the servers with no Nest. */
export function eachServer(suite: (server: Server) => void) {
  eachStack(({ adapter, route }) =>
    suite({
      isNest: true,
      isFastify: adapter === 'Fastify',
      handlerName: 'Things\\.create',
      route,
    }),
  );
  describe.each(PLAIN_SERVERS)('with plain %s', (name) =>
    suite({
      isNest: false,
      isFastify: name === 'Fastify',
      handlerName: '.+',
      route: (handle, spec) => startPlainRoute(name, handle, spec),
    }),
  );
}
