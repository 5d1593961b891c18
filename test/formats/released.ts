import { readFileSync } from 'node:fs';

export const fixture = (name) => readFileSync(`test/fixtures/v1/${name}`, 'utf8');

/** Each scenario's stored records, and the answer that they must give. */
export const golden = JSON.parse(fixture('records.json'));

// A refusal is not stored, and its body has gained a field.
const { answer } = golden['a response that was not kept'];
answer.body = JSON.stringify({ ...JSON.parse(answer.body), retryable: false });
