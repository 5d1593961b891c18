export const SQL_STATE = {
  divisionByZero: '22012',
  noTransaction: '25P01',
  serializationFailure: '40001',
  undefinedTable: '42P01',
} as const;

interface DriverError {
  readonly code?: unknown;
  readonly cause?: unknown;
  readonly meta?: unknown;
  readonly driverError?: unknown;
}

/** Looks inside the errors that Drizzle, TypeORM and Prisma wrap around the driver's. */
export function hasState(error: unknown, state: string): boolean {
  if (typeof error !== 'object' || error === null) return false;
  const { code, cause, meta, driverError } = error as DriverError;
  return code === state || [cause, meta, driverError].some((inner) => hasState(inner, state));
}
