/** Where Drizzle, TypeORM, Prisma and Sequelize keep the driver's error. */
const WRAPPED = ['cause', 'driverError', 'meta', 'driverAdapterError', 'original'];

/** An error, and each one that it wraps. */
export function layersOf(error: unknown): Record<string, unknown>[] {
  if (typeof error !== 'object' || error === null) return [];
  const layer = error as Record<string, unknown>;
  return [layer, ...WRAPPED.flatMap((field) => layersOf(layer[field]))];
}
