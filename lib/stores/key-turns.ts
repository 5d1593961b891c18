import { deadline } from '../time.js';

/** A turn that takes longer is given up, so that a call which never ends does not block its key. */
const TURN_LIMIT = 5000;
/** Nobody waits for such a call any more, and sending it would hold up those behind it. */
const WAIT_LIMIT = 2 * TURN_LIMIT;

/** Makes a call on a turn's behalf. It rejects when the turn is given up, and from then on sends nothing. */
export type InTurn = <T>(
  call: () => Promise<T>,
  onLate?: (answer: Promise<T>) => void,
) => Promise<T>;

/** Lets this process change each key one call at a time. */
export class KeyTurns {
  private readonly lastOf = new Map<string, Promise<unknown>>();

  take<T>(key: string, action: (inTurn: InTurn) => Promise<T>): Promise<T> {
    const queuedAt = performance.now();
    const start = (): Promise<T> => {
      if (performance.now() - queuedAt < WAIT_LIMIT) return runTurn(action);
      throw new Error(`The call waited ${WAIT_LIMIT} ms for its key, and was not sent.`);
    };
    const turn = (this.lastOf.get(key) ?? Promise.resolve()).then(start, start);
    this.lastOf.set(key, turn);
    return turn.finally(() => {
      if (this.lastOf.get(key) === turn) this.lastOf.delete(key);
    });
  }
}

function runTurn<T>(action: (inTurn: InTurn) => Promise<T>): Promise<T> {
  const open = new Set<() => void>();
  let isOver = false;
  const cancel = deadline(TURN_LIMIT, () => {
    isOver = true;
    for (const giveUp of open) giveUp();
  });
  const inTurn: InTurn = (call, onLate) =>
    new Promise((resolve, reject) => {
      if (isOver) throw tooSlow();
      const answer = call();
      const giveUp = (): void => {
        onLate?.(answer);
        reject(tooSlow());
      };
      open.add(giveUp);
      answer.finally(() => open.delete(giveUp)).then(resolve, reject);
    });
  return inTurn(async () => action(inTurn)).finally(cancel);
}

function tooSlow(): Error {
  return new Error(`The cache did not answer within ${TURN_LIMIT} ms.`);
}
