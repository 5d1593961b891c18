import { createReadStream } from 'node:fs';
import { createInterface } from 'node:readline';
import type { Fault } from '../history.js';
import type { Exit, Pause } from './faults.js';
import type { HandlerNote, Note, Stamp, StoreNote } from './journal.js';

export type StoreLine = StoreNote & Stamp;
export type KeyLine = (HandlerNote & Stamp) | StoreLine;

/** What the apps' journals say. */
export interface Journals {
  /** By operation, in the order of time. */
  lines: Map<string, KeyLine[]>;
  /** The store calls that were rejected or late, by process. */
  failures: Map<number, StoreLine[]>;
  stalls: Pause[];
}

export interface Evidence extends Journals {
  exits: Exit[];
  faults: Fault[];
  /** The same, but each lasts until the apps have recovered from its round. */
  aftermaths: Fault[];
}

/** A store key hides its user. So each user first sends this key, whose store key gives the user away. */
export const introductionOf = (user: string): string => `i-am-${user}`;

export async function readJournals(files: string[], users: string[]): Promise<Journals> {
  const journals: Journals = { lines: new Map(), failures: new Map(), stalls: [] };
  const introduced = new Map(users.map((user) => [introductionOf(user), user]));
  const userOf = new Map<string, string>();

  for (const file of files) {
    for await (const text of createInterface(createReadStream(file))) {
      const line = JSON.parse(text) as Note & Stamp;
      if (line.type === 'stall') {
        journals.stalls.push({ instance: line.instance, from: line.from, to: line.at });
      } else if ('operation' in line) {
        append(journals.lines, line.operation, line);
      } else {
        if (line.type !== 'granted') append(journals.failures, line.pid, line);
        const [scope, , key, ...step] = line.key.split(':');
        if (introduced.has(key)) userOf.set(scope, introduced.get(key)!);
        else if (userOf.has(scope) && step.length === 0) {
          append(journals.lines, `${userOf.get(scope)}/${key}`, line);
        }
      }
    }
  }
  for (const lines of journals.lines.values()) lines.sort((a, b) => a.at - b.at);
  return journals;
}

export function append<Key, Item>(groups: Map<Key, Item[]>, key: Key, item: Item): void {
  if (!groups.get(key)?.push(item)) groups.set(key, [item]);
}

export function overlaps(span: { from: number; to: number }, from: number, to: number): boolean {
  return span.from <= to && span.to >= from;
}

/** For how long an instance stood still at a stretch, at some time between `from` and `to`. */
export function longestStall(
  { stalls }: Evidence,
  instance: number,
  from: number,
  to: number,
): number {
  const found = stalls.filter((stall) => stall.instance === instance && overlaps(stall, from, to));
  return Math.max(0, ...found.map((stall) => stall.to - stall.from));
}
