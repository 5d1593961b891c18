import type { Body } from '../begin-in-time.js';

/** One database connection of a library that keeps the open transaction in async context. */
export interface AmbientConnection {
  /** The transaction that the caller is in, if any. */
  current(): unknown;
  /** Opens a transaction that the rest of the app sees too. */
  readonly run?: (work: Body) => PromiseLike<unknown>;
}

/** How to find one such library. Nothing is imported, since the app may not have it. */
export interface AmbientLibrary {
  /** Gives the connection that a provider stands for, if any, and watches its transactions from now on. */
  adopt(provider: object): AmbientConnection | undefined;
  /** The providers that the library lists by itself, for an app that does not give them to Nest. */
  registered?(): object[];
}
