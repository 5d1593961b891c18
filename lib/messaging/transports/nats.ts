import { asRpcException, type Transport } from './transport.js';

interface NatsContext {
  getHeaders?(): Iterable<[string, string[]]> | undefined;
}

export const nats: Transport<NatsContext> = {
  recognizes: (context) => context.getHeaders !== undefined,
  headers: (context) => context.getHeaders?.() ?? [],
  spellRefusal: asRpcException,
};
