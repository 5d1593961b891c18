// Each app process notes what it does in a file, outside the store, so that the checker need not take the library's word.
import { createReadStream, openSync, writeSync } from 'node:fs';
import { createInterface } from 'node:readline';
import type { Claim, IdempotencyStore } from 'nestjs-idempotency';
import { append, LATE, now } from './history.js';
import type { Evidence, FollowUpNote, HandlerNote, Stamp, StoreNote } from './history.js';

type Note = HandlerNote | FollowUpNote | StoreNote | { type: 'stall'; from: number };
type Journal = (note: Note) => void;
type Notes = Pick<Evidence, 'lines' | 'failures' | 'stalls'>;

const SHORTEST_STALL = 150;
/** A store key hides its user. So each user first sends this and its name as a key, which gives the user away. */
export const INTRODUCTION = 'i-am-';

/** Each note is written at once, so that it survives a kill. */
export function openJournal(file: string, instance: number): Journal {
  const descriptor = openSync(file, 'a');
  const { pid } = process;
  return (note) =>
    void writeSync(descriptor, `${JSON.stringify({ ...note, at: now(), instance, pid })}\n`);
}

/** Notes what the store tells this process. */
export function watchStore(store: IdempotencyStore, note: Journal): void {
  function watch<Rest extends unknown[], Answer>(
    call: StoreNote['call'],
    send: (key: string, claim: Claim, ...rest: Rest) => Promise<Answer>,
    isGranted: (answer: Answer) => boolean,
  ): typeof send {
    return (key, claim, ...rest) => {
      const facts = { call, key, token: claim.token, sentAt: now() };
      const timer = setTimeout(() => note({ type: 'late', ...facts }), LATE).unref();
      const answer = send(key, claim, ...rest);
      void answer
        .then(
          (value) => isGranted(value) && note({ type: 'granted', ...facts }),
          () => note({ type: 'rejected', ...facts }),
        )
        .finally(() => clearTimeout(timer));
      return answer;
    };
  }

  store.claim = watch('claim', store.claim.bind(store), ({ state }) => state === 'acquired');
  store.renew = watch('renew', store.renew.bind(store), Boolean);
  store.complete = watch('complete', store.complete.bind(store), Boolean);
  store.release = watch('release', store.release.bind(store), () => false);
}

/** Reports each time that this process has stood still, by a signal or on a busy machine. */
export function watchStalls(onStall: (from: number, to: number) => void): NodeJS.Timeout {
  let last = now();
  return setInterval(() => {
    const from = last;
    last = now();
    if (last - from > SHORTEST_STALL) onStall(from, last);
  }, 25).unref();
}

/** The first file must be that of the instance to which the users introduced themselves. */
export async function readJournals(files: string[]): Promise<Notes> {
  const notes: Notes = { lines: new Map(), failures: new Map(), stalls: [] };
  const users = new Map<string, string>();
  const owners = new Map<string, string>();
  const followUps: (FollowUpNote & Stamp)[] = [];

  for (const file of files) {
    for await (const text of createInterface(createReadStream(file))) {
      const line = JSON.parse(text) as Note & Stamp;
      if (line.type === 'stall') {
        notes.stalls.push({ instance: line.instance, from: line.from, to: line.at });
      } else if ('operation' in line) {
        append(notes.lines, line.operation, line);
        for (const stepKey of line.stepKeys ?? []) owners.set(stepKey, line.operation);
      } else if ('stepKey' in line) {
        followUps.push(line);
      } else {
        if (line.type !== 'granted') append(notes.failures, line.pid, line);
        // The key of the boot's own transaction has no third part.
        const [scope, , key = '', ...step] = line.key.split(':');
        if (key.startsWith(INTRODUCTION)) users.set(scope, key.slice(INTRODUCTION.length));
        else if (users.has(scope) && step.length === 0) {
          append(notes.lines, `${users.get(scope)}/${key}`, line);
        }
      }
    }
  }
  for (const line of followUps) {
    if (!owners.has(line.stepKey)) {
      throw new Error('A follow-up ran that no handler had asked for.');
    }
    append(notes.lines, owners.get(line.stepKey)!, line);
  }
  for (const lines of notes.lines.values()) lines.sort((a, b) => a.at - b.at);
  return notes;
}
