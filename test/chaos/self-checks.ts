// Each takes a safeguard away, and passes only if the checker then finds the harm.
import type { IdempotencyStore } from 'nestjs-idempotency';
import type { FaultName } from './faults.js';

interface SelfCheck {
  workloads: string[];
  faults: FaultName[];
  finding: string;
  /** Default: short. */
  tempo?: 'full';
  /** Absent where the app or its client leaves the safeguard out. */
  sabotage?(store: IdempotencyStore): void;
}

export const SELF_CHECKS: Record<string, SelfCheck> = {
  renewal: {
    workloads: ['redis'],
    faults: ['hang-ups'],
    finding: 'second effect: the lease still held',
    sabotage(store) {
      store.renew = () => Promise.resolve(true);
    },
  },
  'token-check': {
    workloads: ['redis'],
    faults: ['pause'],
    finding: 'second answer: both were recorded',
    sabotage(store) {
      const complete = store.complete.bind(store);
      store.complete = async (key, claim, record) =>
        (await complete(key, claim, record)) ||
        store.delete(key).then(() => complete(key, claim, record));
    },
  },
  'takeover-delay': {
    workloads: ['redis'],
    faults: ['kill', 'full store'],
    finding: 'second effect: the taker did not wait',
    sabotage(store) {
      const claim = store.claim.bind(store);
      store.claim = (key, bid) => claim(key, { ...bid, mayTakeOver: true });
    },
  },
  'clean-up': {
    workloads: ['redis'],
    faults: ['hang-ups'],
    finding: 'memory not returned',
    sabotage(store) {
      const complete = store.complete.bind(store);
      const leaked: Buffer[] = [];
      store.complete = (...call) => {
        leaked.push(Buffer.alloc(10_000));
        return complete(...call);
      };
    },
  },
  'replica-wait': {
    workloads: ['sentinel'],
    faults: ['failover from a dead primary'],
    finding: 'rerun after record',
  },
  'second-replica': {
    workloads: ['sentinel'],
    faults: ['failover from a live primary'],
    finding: 'rerun after record',
  },
  'synchronous-standby': {
    workloads: ['postgres-failover'],
    faults: ['failover from a dead primary'],
    finding: 'wrong receipt',
  },
  transaction: {
    workloads: ['postgres', 'mysql-typeorm', 'mongodb'],
    // MongoDB's driver sends a commit again, so there it takes a long pause.
    faults: ['lost commit replies', 'kill', 'pause'],
    tempo: 'full',
    finding: 'two or more orders',
  },
  undo: {
    workloads: ['postgres-typeorm', 'mysql-typeorm', 'mongodb'],
    faults: ['kill'],
    finding: 'charge without an order',
  },
  afterCommit: {
    workloads: ['postgres-typeorm', 'mysql-typeorm', 'mongodb'],
    faults: ['kill'],
    finding: 'event without its order',
  },
};
