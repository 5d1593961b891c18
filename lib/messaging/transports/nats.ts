import { deliveredOnce, type Transport } from './transport.js';

interface NatsContext {
  getHeaders?(): Iterable<[string, string[]]> | undefined;
}

export const nats: Transport<NatsContext> = {
  recognizes: (context) => context.getHeaders !== undefined,
  describe: (received) => ({
    ...deliveredOnce(received),
    headers: () => received.context.getHeaders?.() ?? [],
  }),
};
