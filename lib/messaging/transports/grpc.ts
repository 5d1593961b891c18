import { withoutRepeats } from '../../core/identity/keys.js';
import { asRpcException, type Transport } from './transport.js';

interface Metadata {
  getMap?(): Record<string, string | Buffer>;
}

export const grpc: Transport<Metadata> = {
  recognizes: (metadata) => metadata.getMap !== undefined,
  // Metadata are HTTP headers, which a proxy may repeat.
  headers: (metadata) =>
    Object.entries(metadata.getMap?.() ?? {}).map(([name, value]) => [
      name,
      typeof value === 'string' ? withoutRepeats(value) : value,
    ]),
  spellRefusal: asRpcException,
};
