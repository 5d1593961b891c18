import type { Attempt, IdempotencyStore } from 'nestjs-idempotency';
import type { FakeProvider } from '../../../sample/payments/fake-provider.js';
import type { Receipt } from '../../../sample/payments/ledger.js';
import type { NewPayment } from '../../../sample/payments/payments.controller.js';
import type { Server } from '../../support/servers/process.js';

/** All that the payments campaign knows of a database. To add one, list it in `databases.ts`. */
export interface Database {
  title: string;
  /** Starts a server that keeps its commits through `stop()`, which must be a crash. */
  start(): Promise<Server & { readonly url: string }>;
  /** Whether these bytes from a client ask for a commit. */
  isCommit(request: Buffer): boolean;
  /** Connects an app process, and creates the tables if they are missing. */
  connect(appUrl: string, storeUrl: string): Promise<AppConnection>;
  readLedger(url: string): Promise<Receipt[]>;
  countOpenTransactions(url: string): Promise<number>;
}

export interface AppConnection {
  store: IdempotencyStore;
  maxRunTime?: number;
  /** The ORM's own transaction. The sample's handler takes `tx` as an `EntityManager`. */
  transaction<T>(work: (tx: unknown) => Promise<T>): Promise<T>;
  /** A controller in the place of the sample's, where `tx` is not TypeORM's. */
  Payments?: new (provider: FakeProvider) => {
    pay(payment: NewPayment, attempt: Attempt): Promise<Receipt>;
  };
}
