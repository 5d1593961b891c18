import type { KeptRecord } from './record.js';
import { WaitingLine } from './waiting-line.js';

const MAX_BYTES = 64 * 1024 * 1024;
/** About what a run keeps beside the body of its result, so that many small ones count too. */
const OVERHEAD = 1024;

/** Limits the bytes of the results that are on their way to the store. */
export class Unwritten {
  private readonly waiting: WaitingLine;
  private bytes = 0;

  constructor(timeout: number) {
    this.waiting = new WaitingLine(timeout);
  }

  /** False if there is no room. One result always fits, whatever `maxResponseSize` allows. */
  add(record: KeptRecord): boolean {
    const bytes = this.bytes + sizeOf(record);
    if (bytes > MAX_BYTES && this.bytes > 0) return false;
    this.bytes = bytes;
    return true;
  }

  /** A store that works soon makes room. */
  async addWhenRoom(record: KeptRecord): Promise<boolean> {
    return (await this.waiting.join(() => this.add(record) || undefined)) ?? false;
  }

  remove(record: KeptRecord): void {
    this.bytes -= sizeOf(record);
    this.waiting.advance();
  }
}

function sizeOf(record: KeptRecord): number {
  return record.body.length + OVERHEAD;
}
