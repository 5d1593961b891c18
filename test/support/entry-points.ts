// Every entry point behind one `call`, for the options that work on them all.
import { startContext, startRoute } from './apps.js';
import { CALLS, type CallSpec } from './calls.js';
import { startIdempotency, startPlainRoute } from './plain.js';

type Handle = (given) => unknown;
const FIRST = { id: 'key-1' };

function overHttp(start) {
  return async (handle: Handle, spec: CallSpec = {}) => {
    const options = { key: 'body.id', ...spec.options };
    const app = await start(handle, { ...spec, options });
    const call = async (body: object = FIRST) => {
      const { status, text } = await app.send({ body, key: null });
      if (status >= 400) throw Object.assign(new Error(text), { status });
      return JSON.parse(text);
    };
    return Object.assign(app, { call });
  };
}

function overService(start) {
  return async (handle: Handle, spec: CallSpec = {}) => {
    const [service, counter] = [await start(spec), { runs: 0 }];
    const call = (input = FIRST) =>
      service.execute(input.id, (attempt) => handle({ input, attempt, run: ++counter.runs }), {
        process: 'default',
        ...spec.options,
      });
    return Object.assign(counter, { service, call });
  };
}

export const ROUTES = [
  {
    kind: 'a route on Express',
    start: overHttp((...given: [Handle, CallSpec]) => startRoute('Express', ...given)),
  },
  {
    kind: 'a route on Fastify',
    start: overHttp((...given: [Handle, CallSpec]) => startRoute('Fastify', ...given)),
  },
  {
    kind: 'the middleware',
    start: overHttp((...given: [Handle, CallSpec]) => startPlainRoute('Express 5', ...given)),
  },
  {
    kind: 'the Fastify plugin',
    start: overHttp((...given: [Handle, CallSpec]) => startPlainRoute('Fastify', ...given)),
  },
];

export const SERVICES = [
  { kind: 'the service', start: overService(async (spec) => (await startContext(spec)).service) },
  { kind: 'execute(), without Nest', start: overService(({ module }) => startIdempotency(module)) },
];

type EntryPoint = {
  kind: string;
  start: (handle: Handle, spec?: CallSpec) => Promise<{ runs; service; call }>;
};

/** Those that have selectors. */
export const HANDLERS: EntryPoint[] = [...ROUTES, ...CALLS];
/** Those whose result is a value. */
export const VALUE_CALLS: EntryPoint[] = [...CALLS, ...SERVICES];
export const ENTRY_POINTS: EntryPoint[] = [...HANDLERS, ...SERVICES];

export const numbered = ({ run }) => ({ run });
