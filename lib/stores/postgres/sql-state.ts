import { layersOf } from '../../transactions/error-layers.js';

export const SQL_STATE = {
  divisionByZero: '22012',
  noTransaction: '25P01',
  unknownStatement: '26000',
  duplicateStatement: '42P05',
  serializationFailure: '40001',
  insufficientPrivilege: '42501',
  undefinedTable: '42P01',
} as const;

export function hasState(error: unknown, state: string): boolean {
  return layersOf(error).some((layer) => layer.code === state || layer.originalCode === state);
}

/** Bad data, a constraint, a deadlock, a size limit, a lock or a trigger. An outage is none of these. */
export function isAboutOneKey(error: unknown): boolean {
  return layersOf(error).some(({ code }) => /^(22|23|40|54|55P03|P0)/.test(String(code)));
}

/** A serialization failure because the row is newer than the transaction, and not because of the app's own reads. */
export function isRowTooNew(error: unknown): boolean {
  return (
    hasState(error, SQL_STATE.serializationFailure) &&
    layersOf(error).some(({ message, originalMessage }) =>
      /concurrent update/.test(String(originalMessage ?? message)),
    )
  );
}
