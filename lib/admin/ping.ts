import type { Call, Policy } from '../engine/call.js';
import { claimFor } from '../engine/engine.js';
import type { StoreGateway } from '../engine/store-gateway.js';
import { newToken } from '../engine/store.js';

/** Milliseconds after which the key goes by itself, should its release fail. */
const LIFETIME = 1000;

/** Claims a key of its own, which has too few parts to be any call's, or to be listed. */
export async function ping(gateway: StoreGateway, policy: Policy): Promise<void> {
  const call: Call = {
    key: '',
    storeKey: `ping:${newToken()}`,
    fingerprint: '',
    policy: { ...policy, lease: LIFETIME, ttl: LIFETIME, maxRunTime: LIFETIME },
    origin: { source: 'service', process: 'ping' },
  };
  const claim = claimFor(call);
  await gateway.claim(call, claim, 'running');
  gateway.strays.add(call, claim);
}
