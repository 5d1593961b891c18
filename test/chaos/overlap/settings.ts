export const LEASE = 1500;
export const STORE_TIMEOUT = 500;

export type StoreName = 'redis' | 'postgres';
export type Release = 'current' | 'first';

/** The release of each instance. */
export const RELEASES: Release[] = ['current', 'current', 'first'];
/** Never killed or restarted, so that whatever it leaks adds up. */
export const LONG_LIVED = 0;
export const RESTARTABLE = [1, 2];

/** A key of this kind gets a response that is too large to keep, or to fit in a socket's buffers. */
export const LARGE = 'large';
export const isLarge = (operation: string): boolean => operation.includes(`/${LARGE}-`);

export interface OverlapSettings {
  store: StoreName;
  /** Each instance reaches the store through a proxy of its own. */
  storeUrls: string[];
  providerUrl?: string;
}

/** The body of a successful response. */
export interface Result {
  operation: string;
  attempt: string;
  release: Release;
  padding: string;
  /** On PostgreSQL, the ledger's row. */
  receipt?: object;
}
