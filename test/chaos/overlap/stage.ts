import type { Server } from '../../support/servers/process.js';
import type { Operation } from '../history.js';
import type { Link } from './link.js';
import type { OverlapSettings } from './settings.js';

/** All that the overlap campaign knows of a store. */
export interface Stage {
  /** It keeps what it has acknowledged through `stop()`, which is a crash. */
  server: Server;
  link: Link;
  settings: OverlapSettings;
  /** Bytes a second while it is throttled: few enough for two cores to offer it twice too much. */
  bandwidth: number;
  clients: number;
  /** Milliseconds between a client's new keys. */
  pace: number;
  /** The share of keys that go to the route with `onAbandoned: 'reject'`. */
  strictShare: number;
  freeze(during: () => Promise<unknown>): Promise<void>;
  /** Whether it refuses writes for want of room. It fails while the store is away. */
  setFull(isFull: boolean): Promise<unknown>;
  /** Whether these bytes from a client ask for a commit. */
  isCommit?(request: Buffer): boolean;
  /** Only where effects are in the store's own database. */
  audit?(): Promise<Audit>;
  close(): void;
}

export interface Audit {
  /** What is wrong with a key's effects. */
  examine(operation: Operation): string[];
  leftOpen: number;
}
