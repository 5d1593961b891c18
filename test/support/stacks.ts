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
import { IS_ECOSYSTEM_TIER, IS_LONG_RUN } from './tier.js';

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

/** Runs a suite on both adapters: with no `@Res()`, or in the ecosystem tier's long run with a passthrough one. */
export function eachStack(suite: (stack: Stack) => void) {
  const passthrough = IS_ECOSYSTEM_TIER;
  (passthrough && !IS_LONG_RUN ? describe.skip : describe).each(ADAPTERS)(
    `with Nest on %s${passthrough ? ', under a passthrough @Res()' : ''}`,
    (adapter) =>
      suite({
        adapter,
        app: (spec) => startApp(adapter, spec),
        route: (handle, spec) => startRoute(adapter, handle, { passthrough, ...spec }),
      }),
  );
}

/** Runs a suite that needs nothing of Nest's on both stacks, and in the ecosystem tier on the servers with no Nest. */
export function eachServer(suite: (server: Server) => void) {
  eachStack(({ adapter, route }) =>
    suite({
      isNest: true,
      isFastify: adapter === 'Fastify',
      handlerName: 'Things\\.create',
      route,
    }),
  );
  if (!IS_ECOSYSTEM_TIER) return;
  describe.each(PLAIN_SERVERS)('with plain %s', (name) =>
    suite({
      isNest: false,
      isFastify: name === 'Fastify',
      handlerName: '.+',
      route: (handle, spec) => startPlainRoute(name, handle, spec),
    }),
  );
}
