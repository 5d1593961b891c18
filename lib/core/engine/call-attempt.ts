import { hash, randomUUID } from 'node:crypto';
import { misuse } from '../errors.js';
import type { Attempt } from './attempt.js';
import type { IdempotencyRecord } from './record.js';
import type { Run } from './run.js';
import type { Steps } from './steps.js';
import type { Transaction } from './store.js';
import type { Class } from './values.js';

/** What an attempt has when it holds a claim. */
export interface Protection {
  readonly run: Run;
  readonly steps: Steps;
  toRecord(value: unknown): IdempotencyRecord;
}

/** Its state is private, so that logging an attempt prints no store and no credential. */
export class CallAttempt implements Attempt {
  readonly key: string | undefined;
  readonly takeover: boolean;
  readonly #protection?: Protection;
  #storeKey?: string;
  #idleSignal?: AbortSignal;
  #stepNames?: Set<string>;

  constructor(call?: { key: string; storeKey: string }, protection?: Protection) {
    this.key = call?.key;
    this.takeover = protection?.run.takeover ?? false;
    this.#storeKey = call?.storeKey;
    this.#protection = protection;
  }

  get signal(): AbortSignal {
    return this.#protection?.run.signal ?? (this.#idleSignal ??= new AbortController().signal);
  }

  deriveKey(name: string): string {
    checkName('deriveKey', name);
    // With no key there is no retry to recognise, and two calls must not look alike downstream.
    this.#storeKey ??= randomUUID();
    return asUuid(hash('sha256', JSON.stringify([this.#storeKey, name]), 'hex'));
  }

  async step<T>(
    name: string,
    fn: () => T | Promise<T>,
    { type }: { type?: Class } = {},
  ): Promise<T> {
    checkName('step', name);
    this.#stepNames ??= new Set();
    if (this.#stepNames.has(name)) {
      throw misuse(
        `The step ${JSON.stringify(name)} was used twice in one attempt. Give each step its own name.`,
      );
    }
    this.#stepNames.add(name);
    return this.#protection ? this.#protection.steps.run(name, fn, type) : fn();
  }

  async completeIn(tx: Transaction, value: unknown): Promise<void> {
    await this.#protection?.run.completeIn(tx, this.#protection.toRecord(value));
  }
}

function checkName(method: string, name: unknown): void {
  if (typeof name !== 'string' || name === '') {
    throw misuse(`${method}() takes a name as its first argument, such as 'charge'.`);
  }
}

/** A version 8 UUID, because some providers take nothing longer or of another shape. */
function asUuid(hex: string): string {
  return hex.replace(/^(.{8})(.{4}).(.{3}).(.{3})(.{12}).*/, '$1-$2-8$3-8$4-$5');
}
