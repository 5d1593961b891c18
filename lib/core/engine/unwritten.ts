import type { IdempotencyRecord } from './record.js';

const MAX_BYTES = 64 * 1024 * 1024;
/** About what a run keeps beside the body of its result, so that many small ones count too. */
const OVERHEAD = 1024;

/** Counts the bytes of the results that wait to be written. */
export class Unwritten {
  private bytes = 0;

  get isOverLimit(): boolean {
    return this.bytes > MAX_BYTES;
  }

  add(record: IdempotencyRecord): void {
    this.bytes += sizeOf(record);
  }

  remove(record: IdempotencyRecord): void {
    this.bytes -= sizeOf(record);
  }
}

function sizeOf(record: IdempotencyRecord): number {
  return record.kind === 'done' ? 0 : record.body.length + OVERHEAD;
}
