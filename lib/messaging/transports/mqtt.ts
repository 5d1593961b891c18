import { deliveredOnce, type Transport } from './transport.js';

interface MqttContext {
  getPacket?(): { properties?: { userProperties?: object } };
}

/** At any QoS, the client acknowledges a message before Nest has handled it. */
export const mqtt: Transport<MqttContext> = {
  recognizes: (context) => context.getPacket !== undefined,
  describe: (received) => ({
    ...deliveredOnce(received),
    // MQTT 5 has user properties, and earlier versions have nothing like a header.
    headers: () => Object.entries(received.context.getPacket?.().properties?.userProperties ?? {}),
  }),
};
