import { deliveredOnce, type Transport } from './transport.js';

export const redis: Transport<{ getChannel?(): unknown }> = {
  // A custom transport's context may give a channel too, but not as its name.
  recognizes: (context) => typeof context.getChannel?.() === 'string',
  describe: deliveredOnce,
};
