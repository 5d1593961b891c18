import type { IdempotencyStore } from 'nestjs-idempotency';
import type { Order } from '../../sample/payments/tables.js';
import type { Server } from '../support/servers/process.js';
import type { FaultName } from './faults.js';
import type { OpenShop } from './shop.js';

export interface Workload {
  /** Imported on demand, so that a process loads only its own driver or ORM. */
  server(this: void): Promise<{ start(without?: string): Promise<Backend> }>;
  client(this: void): Promise<{ connect(settings: AppSettings): Promise<Client> }>;
  faults: FaultName[];
  /** For faults that cannot overlap. */
  isOneAtATime?: boolean;
  /** The least number of rounds, unless the command gives one. */
  rounds?: number;
  lease: number;
  /** Only for checkouts. It is short, so that undos race with retries and with paused attempts. */
  undoAfter?: number;
  /** The module is given only its store and `undoAfter`, so `lease` must be the default. No handler outlasts it. */
  hasDefaults?: boolean;
  clients: number;
  /** Milliseconds between a client's new keys. */
  pace: number;
  /** The share of keys that go to the plain route, which refuses an abandoned key. */
  rejectShare: number;
}

/** A store's server, as the campaign sees it. A method is needed only by the fault that calls it. */
export interface Backend {
  /** It keeps what it has acknowledged through `stop()`, which is a crash. */
  server: Server;
  url: string;
  /** Bytes a second in an overload: few enough for two cores to offer twice too much. */
  bandwidth?: number;
  /** Without this, a freeze holds the requests in the proxies. */
  setFrozen?(isFrozen: boolean): void;
  setFull?(isFull: boolean): Promise<unknown>;
  /** A `silent` primary is dead, and nothing tells its clients so. */
  failOver?(primary: 'dead' | 'alive' | 'silent'): Promise<void>;
  /** For what it has opened in the campaign's own process. */
  close?(): void;
  /** Only where the workload is checkouts. */
  ledger?: Ledger;
}

export interface Ledger {
  read(): Promise<Order[]>;
  /** Whether these bytes from a client ask for a commit. */
  isCommit(request: Buffer): boolean;
  /** An id for each. */
  listOpenTransactions(): Promise<string[]>;
  /** For how long the server keeps a transaction whose client is gone. */
  orphanLifetime?: number;
}

/** What an app process has of the store. */
export interface Client {
  store: IdempotencyStore;
  maxRunTime?: number;
  /** Without it, the effect is a note in the journal. */
  openShop?: OpenShop;
  /** Opens a transaction on `appUrl`. Without it, the store opens them. */
  transaction?: <T>(work: (tx: unknown) => Promise<T>) => Promise<T>;
}

export interface AppSettings {
  workload: string;
  seed: string;
  /** The name of a self-check. */
  without?: string;
  providerUrl: string;
  instance: number;
  journal: string;
  /** Two proxies to the same server: one for the store, and one for the app's own pool. */
  storeUrl: string;
  appUrl: string;
}

const EVERYWHERE: FaultName[] = [
  'kill',
  'rolling restart',
  'pause',
  'hang-ups',
  'store freeze',
  'outage',
  'cut connections',
  'one instance cut off',
];
const PRESSURE: FaultName[] = ['full store', 'overload', 'slow readers'];
const COMMITS: FaultName[] = ['lost commits', 'lost commit replies', 'commit in doubt'];
const TWO_POOLS: FaultName[] = [...EVERYWHERE, ...COMMITS, 'app pool cut', 'store pool cut'];

const CHECKOUTS = { lease: 1500, undoAfter: 1000, clients: 12, pace: 100, rejectShare: 0 };

export const WORKLOADS: Record<string, Workload> = {
  redis: {
    server: () => import('./stores/redis.js'),
    client: () => import('./stores/redis.js'),
    faults: [...EVERYWHERE, ...PRESSURE],
    lease: 1500,
    clients: 48,
    pace: 40,
    rejectShare: 0.3,
  },
  sentinel: {
    server: () => import('./stores/sentinel.js'),
    client: () => import('./stores/sentinel.js'),
    faults: ['failover from a dead primary', 'failover from a live primary'],
    isOneAtATime: true,
    // Longer than a failover takes.
    lease: 12_000,
    clients: 48,
    pace: 150,
    rejectShare: 0.3,
  },
  postgres: {
    ...CHECKOUTS,
    server: () => import('./stores/postgres.js'),
    client: () => import('./stores/postgres.js'),
    faults: [...EVERYWHERE, ...PRESSURE, ...COMMITS],
    clients: 18,
  },
  'postgres-typeorm': {
    ...CHECKOUTS,
    server: () => import('./stores/postgres.js'),
    client: () => import('./stores/typeorm.js'),
    faults: TWO_POOLS,
  },
  'mysql-typeorm': {
    ...CHECKOUTS,
    server: () => import('./stores/mysql.js'),
    client: () => import('./stores/typeorm.js'),
    faults: TWO_POOLS,
  },
  mongodb: {
    ...CHECKOUTS,
    server: () => import('./stores/mongodb.js'),
    client: () => import('./stores/mongodb.js'),
    faults: TWO_POOLS,
    clients: 6,
  },
};

const DEFAULTS = { hasDefaults: true, lease: 30_000 };
WORKLOADS['redis-defaults'] = { ...WORKLOADS.redis, ...DEFAULTS, rejectShare: 1 };
WORKLOADS['postgres-defaults'] = { ...WORKLOADS.postgres, ...DEFAULTS };
WORKLOADS['postgres-failover'] = {
  ...CHECKOUTS,
  ...DEFAULTS,
  server: () => import('./stores/postgres-standby.js'),
  client: () => import('./stores/postgres.js'),
  faults: ['failover from a dead primary', 'failover from a silent primary'],
  isOneAtATime: true,
  rounds: 6,
};
WORKLOADS['postgres-typeorm-failover'] = {
  ...WORKLOADS['postgres-failover'],
  client: () => import('./stores/typeorm.js'),
};
