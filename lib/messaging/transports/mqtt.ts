import { asRpcException, type Transport } from './transport.js';

interface MqttContext {
  getPacket?(): { properties?: { userProperties?: object } };
}

export const mqtt: Transport<MqttContext> = {
  recognizes: (context) => context.getPacket !== undefined,
  // MQTT 5 has user properties, and earlier versions have nothing like a header.
  headers: (context) => Object.entries(context.getPacket?.().properties?.userProperties ?? {}),
  spellRefusal: asRpcException,
};
