import { describe } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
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
import { eachStore, type NewStore } from './stores.js';

type Route = Awaited<ReturnType<typeof startRoute>>;

/** A Nest app on one adapter and one store. */
export interface Stack {
  adapter: AdapterName;
  newStore: NewStore;
  app: (spec: AppSpec) => ReturnType<typeof startApp>;
  route: (handle: (given) => unknown, spec?: RouteSpec) => Promise<Route>;
}

/** Any server, with Nest or without. */
export interface Server {
  isNest: boolean;
  isFastify: boolean;
  /** A pattern for what a warning calls the handler. */
  handlerName: string;
  newStore: NewStore;
  route: (
    handle: (given) => unknown,
    spec?: PortableSpec,
  ) => Promise<Omit<Route, 'app' | 'service'> & { service: Pick<Route['service'], 'inspect'> }>;
}

const inMemory = async () => new MemoryStore();

async function withStore<Spec extends PortableSpec>(newStore: NewStore, spec?: Spec) {
  return { ...spec, module: { store: await newStore(), ...spec?.module } };
}

function eachAdapter(newStore: NewStore, style: RouteSpec, suite: (stack: Stack) => void) {
  describe.each(ADAPTERS)('with Nest on %s', (adapter) =>
    suite({
      adapter,
      newStore,
      app: async (spec) => startApp(adapter, await withStore(newStore, spec)),
      route: async (handle, spec) =>
        startRoute(adapter, handle, { ...style, ...(await withStore(newStore, spec)) }),
    }),
  );
}

function withPassthrough(suite: (stack: Stack) => void) {
  describe('on memory, under @Res({ passthrough: true })', () =>
    eachAdapter(inMemory, { passthrough: true }, suite));
}

/** Runs a suite on both adapters: on every store with no `@Res()`, and then with a passthrough one. */
export function eachStack(suite: (stack: Stack) => void) {
  eachStore((newStore) => eachAdapter(newStore, {}, suite));
  withPassthrough(suite);
}

function asServer({ adapter, newStore, route }: Stack): Server {
  const isFastify = adapter === 'Fastify';
  return { isNest: true, isFastify, handlerName: 'Things\\.create', newStore, route };
}

function eachPlainServer(suite: (server: Server) => void) {
  describe.each(PLAIN_SERVERS)('on memory, with plain %s', (name) =>
    suite({
      isNest: false,
      isFastify: name === 'Fastify',
      handlerName: '.+',
      newStore: inMemory,
      route: async (handle, spec) => startPlainRoute(name, handle, await withStore(inMemory, spec)),
    }),
  );
}

/** Runs a suite that needs nothing of Nest's on every stack, and on the servers with no Nest. */
export function eachServer(suite: (server: Server) => void) {
  eachStack((stack) => suite(asServer(stack)));
  eachPlainServer(suite);
}

/** Like `eachServer`, for a suite in which the store plays no part. */
export function eachServerInMemory(suite: (server: Server) => void) {
  describe('on memory', () => eachAdapter(inMemory, {}, (stack) => suite(asServer(stack))));
  withPassthrough((stack) => suite(asServer(stack)));
  eachPlainServer(suite);
}
