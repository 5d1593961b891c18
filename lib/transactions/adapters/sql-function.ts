import type { SqlFunction } from '../../engine/store.js';
import { misuse } from '../../errors.js';
import type { Adapter } from './adapter.js';

/** The app's own bridge to a library that has no adapter. */
export const sqlFunction: Adapter<SqlFunction> = {
  recognizes: (tx) => typeof tx === 'function',
  isTransaction: () => false,
  async execute(run, statement) {
    const result = await run(statement.text(), statement.values);
    if (result !== undefined) return result;
    throw misuse(
      "The function given as a transaction returned nothing. Return the driver's promise from it.",
    );
  },
};
