// What an app process writes to its ledger file, outside the store.
import { openSync, writeSync } from 'node:fs';
import { now } from '../history.js';

export interface Stamp {
  at: number;
  instance: number;
  pid: number;
}

export interface HandlerNote {
  type: 'start' | 'effect' | 'end';
  operation: string;
  attempt: string;
  takeover?: boolean;
}

export interface StoreNote {
  /** `granted`: the store said yes. A call that is `late` may still be granted afterwards. */
  type: 'granted' | 'rejected' | 'late';
  call: 'claim' | 'renew' | 'complete' | 'release';
  key: string;
  token: string;
  sentAt: number;
}

export interface StallNote {
  type: 'stall';
  from: number;
}

export type Note = HandlerNote | StoreNote | StallNote;
export type Journal = (note: Note) => void;

/** Each note is written at once, so that it survives a kill. */
export function openJournal(file: string, instance: number): Journal {
  const descriptor = openSync(file, 'a');
  const { pid } = process;
  return (note) =>
    void writeSync(descriptor, `${JSON.stringify({ ...note, at: now(), instance, pid })}\n`);
}
