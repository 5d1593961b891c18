import type { INestApplicationContext, ModuleMetadata, Type } from '@nestjs/common';
import type { IdempotentOptions } from 'nestjs-idempotency';

/** What the handler does on its first run. Later runs succeed. */
export type Plan = 'throws' | 'asks again' | 'hangs' | 'waits';

export interface Payload {
  id: string;
  plan?: Plan;
}

/** The test's side of one queue. */
export interface Queue {
  /** Messages with the same `lane` reach one consumer in order, where the transport can promise that. */
  publish(payload: Payload, key: string | undefined, lane: number): Promise<unknown>;
  /** How many messages are neither settled nor dead. It is asked once the consumers have gone. */
  countLeft?(): Promise<number>;
  /** Dead letters, or refusals that a sender has taken as final. */
  countDead?(): Promise<number>;
  /** The next reply to a request, if there is one. */
  takeReply?(): Promise<unknown>;
  close(): unknown;
}

/** What a worker process gives to an adapter. */
export interface Consuming {
  url: string;
  queue: string;
  port: number;
  options: IdempotentOptions;
  root: (parts: ModuleMetadata) => Type;
  /** Resolves to false if the handler is to ask for a redelivery. */
  work: (payload: Payload) => Promise<boolean>;
  /** For a consumer that has lost its session with the broker. */
  noteRejoin: () => unknown;
}

/** All that the contract knows of a transport. To add one, list it in `contract.spec.ts`. */
export interface Adapter {
  broker?: 'redis' | 'nats' | 'mqtt' | 'rabbitmq' | 'kafka' | 'sqs';
  /** Who brings back a message that failed, or whose consumer died. */
  redelivery: 'broker' | 'sender' | 'nobody';
  /** Whether a handler can ask for a redelivery by other means than a plain error. */
  canAskAgain?: boolean;
  /** It gets a message this many times before the broker dead-letters it. Default 1. */
  triesBeforeDead?: number;
  /** `ports` are those of the workers that are alive. */
  open(url: string, queue: string, ports: number[]): Queue | Promise<Queue>;
  /** Runs in the worker process. Resolves once messages are taken. */
  consume(given: Consuming): Promise<INestApplicationContext>;
}

export const KEY_HEADER = 'Idempotency-Key';

export function headersFor(key: string | undefined): Record<string, string> {
  return key === undefined ? {} : { [KEY_HEADER]: key };
}
