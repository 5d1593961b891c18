export const SQL_STATE = {
  divisionByZero: '22012',
  noTransaction: '25P01',
  serializationFailure: '40001',
  undefinedTable: '42P01',
} as const;

/** Where Drizzle, TypeORM and Prisma keep the driver's error. */
const WRAPPED = ['cause', 'driverError', 'meta', 'driverAdapterError'];

export function hasState(error: unknown, state: string): boolean {
  if (typeof error !== 'object' || error === null) return false;
  return (
    Reflect.get(error, 'code') === state ||
    WRAPPED.some((field) => hasState(Reflect.get(error, field), state))
  );
}
