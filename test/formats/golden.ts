import { describe, expect, it } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { tampered } from '../support/tools.js';
import { fixture, golden } from './released.js';

/** `once` does the work when records are written, and fails when they should have been replayed. */
export type Run = (store, once: (work: () => unknown) => unknown) => Promise<unknown>;

export interface Scenario {
  run: Run;
  isRandom?: boolean;
}

/** What each store held for `claim` and `COMPLETED`. */
export const stored = JSON.parse(fixture('stores.json'));

export const claim = {
  token: 'token',
  fingerprint: 'print',
  lease: 60_000,
  ttl: 60_000,
  mayTakeOver: true,
};

export const COMPLETED = { state: 'completed', fingerprint: 'print', record: Buffer.from('bytes') };

/** A context is a header with no values, or bytes after "done". Version 1 readers pass over both. */
function withoutContext(record: Buffer) {
  if (record[1] === 0) return record.subarray(0, 2);
  const end = 9 + record.readUInt32BE(5);
  const headers = record.toString('utf8', 9, end).replace(/,?"context-of-call[\w.-]+":\[\]/, '');
  const hasHead = record.readUInt16BE(3) > 0;
  const rest = Buffer.concat([record.subarray(0, 9), Buffer.from(hasHead ? headers : '')]);
  rest.writeUInt32BE(rest.length - 9, 5);
  return Buffer.concat([rest, record.subarray(end)]);
}

/** Checks each scenario against the records of its name in test/fixtures/v1. */
export function describeGolden(scenarios: Record<string, Scenario>) {
  describe.each(Object.entries(scenarios))('%s', (name, { run, isRandom }) => {
    it('is written with the same store keys, fingerprints and bytes', async () => {
      const store = new MemoryStore();
      const writes: object[] = [];
      const complete = (key, given, record) => {
        // A step's name has two forms, and every version reads both.
        const mayDiffer = isRandom || key.includes(':slot:');
        writes.push({
          // The default process of a route or a mutation was its handler's name, which is now only read.
          key: key
            .replace('ALL%0020%002fthings', 'Things.create')
            .replace(/^:pay:(?=.*:field:)/, ':Payments.pay:'),
          fingerprint: given.fingerprint,
          record: mayDiffer ? expect.any(String) : withoutContext(record).toString('base64'),
        });
        return store.complete(key, given, record);
      };
      const answer = await run(tampered(store, { complete }), (work) => work());
      expect(golden[name]).toEqual({ writes, answer });
    });

    it('is replayed from the stored bytes', async () => {
      const store = new MemoryStore();
      for (const { key, fingerprint, record } of golden[name].writes) {
        await store.complete(key, { ...claim, fingerprint }, Buffer.from(record, 'base64'));
      }
      expect(await run(store, () => Promise.reject(new Error('It ran again.')))).toEqual(
        golden[name].answer,
      );
    });
  });
}
