import { deliveredOnce, type Transport } from './transport.js';

export const tcp: Transport<{ getSocketRef?(): unknown }> = {
  recognizes: (context) => context.getSocketRef !== undefined,
  describe: deliveredOnce,
};
