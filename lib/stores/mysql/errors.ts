import { layersOf } from '../../transactions/error-layers.js';

export const ERRNO = {
  /** MariaDB's `innodb_snapshot_isolation`: the row is newer than the transaction. */
  rowTooNew: [1020],
  denied: [1044, 1045, 1142, 1143],
  duplicateKey: [1062],
  noTable: [1046, 1049, 1146],
  /** A timeout, which is also MariaDB's answer to NOWAIT, and MySQL's answer to it. */
  locked: [1205, 3572],
  deadlock: [1213],
  insideTransaction: [1568],
  outOfRange: [1690],
} as const;

export function hasErrno(error: unknown, ...kinds: (readonly number[])[]): boolean {
  const numbers = kinds.flat();
  return layersOf(error).some(({ errno, originalCode }) =>
    numbers.includes(Number(originalCode ?? errno)),
  );
}

/** Whether an error would strike every key alike. mysql2 calls a lost connection `fatal`. */
export function isGeneral(error: unknown): boolean {
  return hasErrno(error, ERRNO.noTable, ERRNO.denied) || layersOf(error).some(({ fatal }) => fatal);
}

/** Takes the record out of an error, since the driver and the ORMs attach the statement and its values. */
export function redact(error: unknown): unknown {
  for (const layer of layersOf(error)) {
    for (const field of ['parameters', 'params']) Reflect.deleteProperty(layer, field);
    for (const field of Object.getOwnPropertyNames(layer)) {
      const text = layer[field];
      if (typeof text !== 'string') continue;
      Reflect.set(layer, field, text.replace(/\bx'[\da-f]+'?|\nparams: [^]*/gi, '…'));
    }
  }
  return error;
}
