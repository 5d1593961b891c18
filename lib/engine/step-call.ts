import { subKeyOf } from '../identity/store-key.js';
import { untilLapse } from '../time.js';
import type { Call } from './call.js';

/** The call of a step, or of a numbered slot that holds a step's name. */
export function below(parent: Call, kind: 'step' | 'slot', name: string): Call {
  const { policy } = parent;
  // A dead attempt's step can outlast that attempt's own lease by up to one lease.
  const wait = untilLapse(policy.lease);
  return {
    ...parent,
    storeKey: subKeyOf(parent.storeKey, kind, name),
    policy: {
      ...policy,
      onConflict: 'wait',
      wait,
      // An earlier attempt may have run the step, so it never runs unprotected.
      onStoreError: 'reject',
      ...(kind === 'slot' && { onAbandoned: 'retry', maxResponseSize: Infinity }),
    },
    isStep: true,
    enclosure: undefined,
    pause: undefined,
    parentKey: parent.storeKey,
    step: kind === 'step' ? name : undefined,
  };
}
