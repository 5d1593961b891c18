import type { Call, Policy } from '../engine/call.js';
import type { Engine } from '../engine/engine.js';
import { newToken } from '../engine/store.js';

/** Milliseconds after which the key goes by itself, should its release fail. */
const LIFETIME = 1000;

/** Claims a key of its own, which has too few parts to be any call's, or to be listed. */
export async function ping(engine: Engine, policy: Policy): Promise<void> {
  const call: Call = {
    key: '',
    storeKey: `ping:${newToken()}`,
    fingerprint: '',
    policy: { ...policy, lease: LIFETIME, ttl: LIFETIME, maxRunTime: LIFETIME },
    origin: { source: 'service', process: 'ping' },
  };
  const writer = engine.createWriter(call);
  await writer.acquire(false, 'running');
  void writer.discard();
}
