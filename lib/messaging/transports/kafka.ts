import { asRpcException, type Transport } from './transport.js';

interface KafkaContext {
  getMessage?(): { headers?: object } | undefined;
}

export const kafka: Transport<KafkaContext> = {
  recognizes: (context) => context.getMessage?.()?.headers !== undefined,
  headers: (context) => Object.entries(context.getMessage?.()?.headers ?? {}),
  spellRefusal: asRpcException,
};
